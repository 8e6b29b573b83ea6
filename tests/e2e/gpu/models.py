"""Random-weight models small enough for a simulated GPU, where every multiplication is slow."""

import shutil

import numpy as np
import openvino as ov
import openvino.opset13 as ops
from support.models import transformers
from support.tiny import tiny

TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)
# A random model's best two tokens are often closer than f16's error, which is about 0.03.
# For these prompts, `int4_decoder`'s stay at least 0.17 apart, for this many tokens.
QUESTIONS = ["Who has seen the moon?", "Name tea.", "What is a candle."]
TOKENS = 6


def byte_tokenizer(folder):
    """A token for each byte, so that the output matrix is small."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    merges = [("n", "o"), ("y", "e"), ("ye", "s")]  # A decoder that reranks answers no or yes.
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = ["<pad>", "<s>", "</s>", *letters, *map("".join, merges)]
    core = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = transformers().PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


@tiny
def int4_decoder(folder):
    """With int4 weights, as most GPU users have. They are large enough for context to matter."""
    library, tokenizer = transformers(), byte_tokenizer(folder)
    config = library.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=64,
        max_position_embeddings=2048,
        initializer_range=0.12,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
    )
    model = library.LlamaForCausalLM(config)
    for number in range(len(tokenizer)):  # Only letters and digits, so that text shows each token.
        text = tokenizer.decode([number])
        if not (text.isascii() and text.isalnum()):
            model.lm_head.weight.data[number] = 0
    model.save_pretrained(folder)
    return ["pull", folder, "--weight-format", "int4"]


def _rewritten(folder, target, find_value, change):
    """Another model without another conversion: a copy with one value of its graph changed."""
    shutil.copytree(folder, target, ignore=shutil.ignore_patterns("openvino_model.*"))
    model = ov.Core().read_model(folder / "openvino_model.xml")
    value = find_value(model)
    readers, changed = value.get_target_inputs(), change(value).output(0)
    changed.get_tensor().set_names(value.get_names())
    value.get_tensor().set_names(set())
    for reader in readers:
        reader.replace_source_output(changed)
    ov.save_model(model, target / "openvino_model.xml", compress_to_fp16=False)
    return target


def contrary(folder, target):
    """A decoder that prefers the tokens which the original likes least."""
    return _rewritten(folder, target, lambda model: model.result.input_value(0), ops.negative)


def overflowing(folder, target, by=2000):
    """A model whose hidden states pass the largest f16, as some real ones' do."""

    def token_embeddings(model):
        return next(
            node.output(0)
            for node in model.get_ordered_ops()
            if node.get_type_name() == "Gather" and len(node.get_output_partial_shape(0)) == 3
        )

    def enlarged(value):
        value = ops.multiply(value, np.float32(by))
        return ops.multiply(value, ops.abs(value))

    return _rewritten(folder, target, token_embeddings, enlarged)


def seeming_large(folder, target):
    """A conversation is restored only where the size of the weights makes reading it slower."""
    shutil.copytree(folder, target)
    with (target / "openvino_model.bin").open("r+b") as weights:
        weights.truncate(100 << 20)
    return target


def large_opposites(first, second):
    """Write `int4_decoder` and its contrary, both seeming large."""
    seeming_large(int4_decoder(), first)
    seeming_large(contrary(int4_decoder(), second.with_name("contrary")), second)
