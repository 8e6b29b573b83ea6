"""python -m support.families.build FOLDER: build, question and export every family.

One process does it all, because importing torch takes longer than an export.
"""

import json
import sys
from pathlib import Path

from ovswap.programs.torch_imports import hide_broken_torchvision

hide_broken_torchvision()

import numpy as np
import torch
import transformers
from optimum.commands.optimum_cli import main as optimum_cli
from PIL import Image

from support.families import EMBEDDER, VISION_MODEL
from support.families.architectures import BUILDERS
from support.families.vocabularies import TEXT

REPLY_TOKENS = 24
ENDS_AFTER = 5
CHATS = [
    [{"role": "user", "content": "Which river flows through the old town?"}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": TEXT},
        {"role": "assistant", "content": "A keeper's day."},
        {"role": "user", "content": "Und auf Französisch?  请 🌊 1024\n\nThanks."},
    ],
]
TEXTS = ["Rain.", TEXT, "Which river flows through the old town?", "Wind from the west. 请"]


def randomise(model, tokenizer):
    """Large weights, and no norm or bias left neutral, so that every part changes the answer."""
    for name, weight in model.named_parameters():
        weight.normal_(1 if "norm" in name and name.endswith("weight") else 0, 0.15)
    # Replies are compared as text, so tokens that do not show as themselves are made unlikely.
    head = model.get_output_embeddings().weight
    for token in range(len(head)):
        is_plain = token < len(tokenizer) and token not in tokenizer.added_tokens_decoder
        text = tokenizer.decode([token]) if is_plain else ""
        if not (text.strip().isalnum() and text.isascii()):
            head[token] *= 0.1
    for weight in model.parameters():
        weight.copy_(weight.bfloat16())


def text_reply(model, tokenizer, messages):
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    ids = torch.tensor([prompt])
    reply = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=REPLY_TOKENS, do_sample=False
    )
    return prompt, reply[0, len(prompt) :].tolist()


def vision_reply(model, tokenizer, messages, folder):
    """As InternVL2's makers chat with it: tiles and a thumbnail, and `<|im_end|>` as the end."""
    picture = Image.open(folder / "picture.png")
    tiles = [picture.crop((left, 0, left + 56, 56)) for left in (0, 56)]
    tiles.append(picture.resize((56, 56), Image.Resampling.BICUBIC))
    pixels = transformers.CLIPImageProcessor.from_pretrained(folder)(tiles, return_tensors="pt")
    features = model.extract_feature(pixels["pixel_values"]).flatten(0, 1)
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    text = text.replace("<image>", f"<img>{'<IMG_CONTEXT>' * len(features)}</img>\n")
    prompt, reply = tokenizer.encode(text, add_special_tokens=False), []
    end, context = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<IMG_CONTEXT>"])
    while len(reply) < REPLY_TOKENS and end not in reply:
        ids = torch.tensor([prompt + reply])
        states = model.language_model.get_input_embeddings()(ids)
        if context in prompt:
            states[ids == context] = features
        output = model.language_model(
            inputs_embeds=states,
            attention_mask=torch.ones_like(ids),
            position_ids=torch.arange(ids.shape[1])[None],
        )
        reply.append(int(output.logits[0, -1].argmax()))
    return prompt, reply


def chat_references(name, model, tokenizer, folder):
    chats = CHATS
    if name == VISION_MODEL:
        pixels = np.random.default_rng(0).integers(0, 256, (56, 112, 3), np.uint8)
        Image.fromarray(pixels).save(folder / "picture.png")
        chats = [*CHATS, [{"role": "user", "content": "<image>What is in this picture?"}]]

    def answer(messages):
        if name == VISION_MODEL:
            return vision_reply(model, tokenizer, messages, folder)
        return text_reply(model, tokenizer, messages)

    if not model.config.tie_word_embeddings:  # Have the first reply end its turn early.
        ends = [text for text in ("<|end|>", "<|im_end|>", "</s>") if text in tokenizer.get_vocab()]
        rows = [tokenizer.convert_tokens_to_ids(ends[0]), answer(chats[0])[1][ENDS_AFTER]]
        head = model.get_output_embeddings().weight
        head[rows] = head[rows[::-1]]
    for messages in chats:
        prompt, reply = answer(messages)
        yield {
            "messages": messages,
            "text": tokenizer.decode(reply, skip_special_tokens=True),
            "prompt": prompt,
            "reply": reply,
        }


def embedding_references(model, tokenizer):
    for text in TEXTS:
        inputs = tokenizer(text, return_tensors="pt")
        vector = model.model(**inputs).last_hidden_state[0, -1]
        prompt = inputs["input_ids"][0].tolist()
        yield {"text": text, "prompt": prompt, "vector": (vector / vector.norm()).tolist()}


def build(name, root):
    folder = root / "original" / name
    folder.mkdir(parents=True)
    transformers.set_seed(0)
    with torch.no_grad():
        model, generation = BUILDERS[name](folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
        model.eval().generation_config = transformers.GenerationConfig(**generation)
        randomise(model, tokenizer)
        if name == EMBEDDER:
            references = list(embedding_references(model, tokenizer))
        else:
            references = list(chat_references(name, model, tokenizer, folder))
    (root / f"{name}.json").write_text(json.dumps(references))
    model.bfloat16().save_pretrained(folder)
    # fp16 would also round the rotary frequencies, which is enough to turn a near tie.
    task = {EMBEDDER: "feature-extraction", VISION_MODEL: "image-text-to-text"}.get(name)
    sys.argv[1:] = ["export", "openvino", "--model", str(folder), "--library", "transformers"]
    sys.argv += ["--task", task or "text-generation-with-past", "--weight-format", "fp32"]
    sys.argv += ["--trust-remote-code"] * (name == VISION_MODEL) + [str(root / "exported" / name)]
    optimum_cli()


if __name__ == "__main__":
    target = Path(sys.argv[1])
    for family in BUILDERS:
        build(family, target)
