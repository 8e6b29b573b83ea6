"""Random-weight models, for architectures of which no small real one can be downloaded.

They say nothing sensible, so tests compare them with the reference library's output.
"""

import functools
import io
import json
import shutil
from pathlib import Path

from support import families
from support.models import CACHE, SMALL, SMOLVLM, building, run_ovswap, transformers

REVISION = 1
QWEN_VISION_TAGS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
DECODER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny(build):
    """Build the original once, and convert it as a user's folder would be."""

    @functools.cache
    def converted():
        folder = CACHE / f"tiny-{REVISION}" / build.__name__
        with building(folder):
            if not (folder / "done").exists():
                shutil.rmtree(folder, ignore_errors=True)
                source = folder / "source"
                source.mkdir(parents=True)
                transformers().set_seed(0)
                conversion = build(source) or ["pull", source, "--weight-format", "fp16"]
                result = run_ovswap(CACHE, *conversion, "--repository", folder)
                assert result.returncode == 0, result.stderr[-3000:]
                shutil.move(result.stdout.strip(), folder / build.__name__)
                (folder / "done").touch()
        return folder / build.__name__

    return converted


def chat_tokenizer(folder, tags=()):
    tokenizer = transformers().AutoTokenizer.from_pretrained(SMALL)
    tokenizer.add_tokens(list(tags), special_tokens=True)
    tokenizer.save_pretrained(folder)
    return tokenizer


@tiny
def random_decoder(folder):
    library = transformers()
    config = library.LlamaConfig(vocab_size=len(chat_tokenizer(folder)), **DECODER)
    library.LlamaForCausalLM(config).save_pretrained(folder)
    # A pull would round the weights and the rotary factors to 16 bits.
    from optimum.intel import OVModelForCausalLM

    exact = folder.with_name("exact")
    OVModelForCausalLM.from_pretrained(folder, export=True, compile=False).save_pretrained(exact)
    chat_tokenizer(exact)
    return ["pull", exact]


def _quantized_chat_model(folder, seed):
    library = transformers()
    library.set_seed(seed)
    shape = DECODER | {"max_position_embeddings": 8192, "tie_word_embeddings": True}
    config = library.LlamaConfig(vocab_size=len(chat_tokenizer(folder)), **shape)
    library.LlamaForCausalLM(config).save_pretrained(folder)
    return ["pull", folder, "--weight-format", "int8"]


@tiny
def chat_model(folder):
    """For plumbing. It has SmolLM2's tokenizer, template and context, and runs on our kernels."""
    return _quantized_chat_model(folder, seed=1)


@tiny
def other_chat_model(folder):
    """Like `chat_model`, with other replies."""
    return _quantized_chat_model(folder, seed=2)


@tiny
def last_token_embedder(folder):
    library = transformers()
    config = library.Qwen3Config(vocab_size=len(chat_tokenizer(folder)), head_dim=32, **DECODER)
    library.Qwen3Model(config).save_pretrained(folder)


@tiny
def qwen_vision(folder):
    library = transformers()
    tokenizer = chat_tokenizer(folder, QWEN_VISION_TAGS)
    start, end, image, video = tokenizer.convert_tokens_to_ids(QWEN_VISION_TAGS)
    rope = {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 10000}
    config = library.Qwen2VLConfig(
        text_config={"vocab_size": len(tokenizer), "rope_parameters": rope, **DECODER},
        vision_config={
            "depth": 1,
            "embed_dim": 32,
            "hidden_size": 64,
            "num_heads": 2,
            "initializer_range": 0.2,
        },
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=image,
        video_token_id=video,
    )
    library.Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    library.Qwen2VLImageProcessor(min_pixels=56 * 56, max_pixels=224 * 224).save_pretrained(folder)


@tiny
def idefics(folder):
    """SmolVLM's own tokenizer, template and processor, with smaller tiles."""
    library = transformers()
    import huggingface_hub

    real = Path(huggingface_hub.snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.txt"]))
    smaller = {
        "preprocessor_config.json": {
            "size": {"longest_edge": 256},
            "max_image_size": {"longest_edge": 64},
        },
        "processor_config.json": {"image_seq_len": 4},
    }
    for file in (*real.glob("*.json"), *real.glob("*.txt")):
        shutil.copyfile(file, folder / file.name)
    for name, changes in smaller.items():
        (folder / name).write_text(json.dumps(json.loads((real / name).read_bytes()) | changes))
    config = json.loads((real / "config.json").read_bytes())
    # Rotary frequencies that are powers of two, so that an fp16 export does not round them.
    config["text_config"] |= {**DECODER, "head_dim": 32, "rope_theta": 2**16}
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config["vision_config"] |= {"image_size": 64, "patch_size": 8, "num_hidden_layers": 1, **shape}
    config["torch_dtype"] = config["text_config"]["torch_dtype"] = "float32"
    (folder / "config.json").write_text(json.dumps(config))
    model = library.Idefics3ForConditionalGeneration(library.AutoConfig.from_pretrained(folder))
    for name, weight in model.named_parameters():
        if "norm" not in name:
            weight.data = weight.data.normal_(0, 0.15).half().float()
    model.save_pretrained(folder)
    # The exporter runs under transformers 4, which does not know how 5 words these.
    shutil.copyfile(real / "generation_config.json", folder / "generation_config.json")
    (folder / "config.json").write_text(json.dumps(config))


def intern_vision(folder):
    return shutil.copytree(families.exported(families.VISION_MODEL), folder)


@tiny
def diffusion(folder):
    library = transformers()
    import diffusers
    from tokenizers.pre_tokenizers import ByteLevel

    letters = sorted(ByteLevel.alphabet())
    words = [
        *letters,
        *(f"{letter}</w>" for letter in letters),
        "at</w>",
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    vocabulary = {word: number for number, word in enumerate(words)}
    text = library.CLIPTextConfig(
        vocab_size=len(words),
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=len(words) - 2,
        eos_token_id=len(words) - 1,
        pad_token_id=len(words) - 1,
    )
    diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(
            block_out_channels=[32] * 4,
            down_block_types=["DownEncoderBlock2D"] * 4,
            up_block_types=["UpDecoderBlock2D"] * 4,
        ),
        text_encoder=library.CLIPTextModel(text),
        tokenizer=library.CLIPTokenizer(
            vocab=vocabulary, merges=[("a", "t</w>")], model_max_length=77
        ),
        unet=diffusers.UNet2DConditionModel(
            sample_size=8,
            block_out_channels=(32, 32),
            layers_per_block=1,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=32,
        ),
        scheduler=diffusers.DDIMScheduler(
            beta_schedule="scaled_linear", clip_sample=False, steps_offset=1
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)


@tiny
def speech(folder):
    library = transformers()
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["The quick brown fox jumps over the lazy dog. Hi, hello!"]),
        model_writer=model,
        model_type="char",
        vocab_size=36,
        hard_vocab_limit=False,
        bos_id=0,
        pad_id=1,
        eos_id=2,
        unk_id=3,
        minloglevel=2,
    )
    (folder / "spm_char.model").write_bytes(model.getvalue())
    tokenizer = library.SpeechT5Tokenizer(str(folder / "spm_char.model"))
    library.SpeechT5Processor(library.SpeechT5FeatureExtractor(), tokenizer).save_pretrained(folder)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = library.SpeechT5Config(
        vocab_size=64,
        hidden_size=32,
        speech_decoder_prenet_units=32,
        speech_decoder_postnet_units=32,
        speech_decoder_prenet_dropout=0.0,
        initializer_range=0.2,
        **{
            f"{half}_{name}": size
            for half in ("encoder", "decoder")
            for name, size in sizes.items()
        },
    )
    speaker = library.SpeechT5ForTextToSpeech(config)
    speaker.speech_decoder_postnet.prob_out.bias.data.fill_(-50)  # Speak for as long as is allowed.
    speaker.save_pretrained(folder)
    vocoder = library.SpeechT5HifiGanConfig(
        upsample_initial_channel=32, normalize_before=False, initializer_range=0.1
    )
    library.SpeechT5HifiGan(vocoder).save_pretrained(folder.parent / "vocoder")
    return ["pull", folder, "--vocoder", folder.parent / "vocoder"]
