"""Tiny random-weight embedders with layers after the pooling, saved by sentence-transformers."""

import functools
import json

from support.models import EMBEDDER, pulled, transformers
from support.tiny import tiny

GEMMA_PROMPTS = {"query": "task: search result | query: ", "document": "title: none | text: "}
GEMMA_WINDOW = 16
"""Tokens, on both sides together."""


def library_modules():
    transformers()
    from sentence_transformers.sentence_transformer import modules

    return modules


@functools.cache
def reference(source):
    transformers()
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(source)).float()


def save_embedder(folder, encoder, *layers, safe_serialization=True, **options):
    from sentence_transformers import SentenceTransformer

    tokenizer = transformers().AutoTokenizer.from_pretrained(pulled(EMBEDDER))
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    for part in encoder, tokenizer:
        part.save_pretrained(bare := folder.with_name(f"{folder.name}-encoder"))
    model = SentenceTransformer(
        modules=[library_modules().Transformer(str(bare)), *layers], **options
    )
    model.save(str(folder), safe_serialization=safe_serialization, create_model_card=False)


def gemma_encoder():
    library = transformers()
    config = library.Gemma3TextConfig(
        vocab_size=30522,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        query_pre_attn_scalar=32,
        layer_types=["sliding_attention", "full_attention"],
        use_bidirectional_attention=True,
        max_position_embeddings=256,
        initializer_range=0.2,
    )
    return library.Gemma3TextModel(config)


def set_gemma_window(folder):
    """transformers halves it each time that it reads the config."""
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"sliding_window": GEMMA_WINDOW}))


@tiny
def embedding_gemma(folder):
    """Laid out as EmbeddingGemma is: two linear layers, here from 64 values to 96 and then 48."""
    modules, linear = library_modules(), {"bias": False, "activation_function": None}
    layers = modules.Dense(64, 96, **linear), modules.Dense(96, 48, **linear), modules.Normalize()
    save_embedder(folder, gemma_encoder(), modules.Pooling(64), *layers, prompts=GEMMA_PROMPTS)
    set_gemma_window(folder)


@tiny
def gemma_with_pickled_layer(folder):
    """Only torch reads that layer, so sentence-transformers exports the whole model."""
    modules = library_modules()
    layers = modules.Pooling(64), modules.Dense(64, 48)
    save_embedder(folder, gemma_encoder(), *layers, safe_serialization=False)
    set_gemma_window(folder)


@tiny
def t5_embedder(folder):
    """Only the encoder, as in sentence-t5 and GTR, and with a pooling that no worker has."""
    library, modules = transformers(), library_modules()
    config = library.T5Config(d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)
    layers = modules.Pooling(32, "max"), modules.Dense(32, 48)
    save_embedder(folder, library.T5EncoderModel(config), *layers)
