"""Random-weight GGUF files of each architecture. llama.cpp says what they should answer."""

import io
import json

import gguf
import numpy as np
import sentencepiece
import tokenizers

TEXT = (
    "The keeper's lamp was lit at dusk, and 1024 ships passed.  Wind from the WEST:\n\n"
    "    def count(words): return len(words)\r\nUnd auf Französisch? 请 🌊 They'LL see/\n"
)
WIDTH, HEADS, KV_HEADS, LAYERS = 256, 4, 2, 4
TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}\n{% endfor %}<|turn|>"


def write_random_gguf(
    file, architecture, splitting="gpt-2", more_tensors=None, *, more_tokens=None, metadata=None
):
    """`splitting` names llama.cpp's pre-tokenizer, or is None for SentencePiece. `more_tokens`
    gives the type of each, and they come last in a byte-level vocabulary. A shape of None in
    `more_tensors` leaves that tensor out."""
    writer = gguf.GGUFWriter(file, architecture)
    head_size = 128 if architecture == "qwen3" else WIDTH // HEADS
    writer.add_context_length(2048)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_freq_base(5000)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_chat_template(TEMPLATE)
    if splitting:
        count = _add_byte_level(writer, splitting, more_tokens or {})
    else:
        count = _add_sentencepiece(writer)
    for key, value in (metadata or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    dice = np.random.default_rng(0)
    for name, shape in (_shapes(architecture, head_size, count) | (more_tensors or {})).items():
        if shape is None:
            continue
        is_factor = "norm" in name or "rope" in name
        values = dice.uniform(0.5, 2, shape) if is_factor else dice.normal(0, 0.08, shape)
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def _shapes(architecture, head_size, tokens):
    queries, keys = HEADS * head_size, KV_HEADS * head_size
    layer = {
        **{f"{each}_norm.weight": [WIDTH] for each in ("attn", "ffn")},
        **{f"ffn_{each}.weight": [WIDTH, WIDTH] for each in ("gate", "up", "down")},
        **{f"attn_{each}.weight": [keys, WIDTH] for each in "kv"},
        "attn_q.weight": [queries, WIDTH],
        "attn_output.weight": [WIDTH, queries],
    }
    shapes = {"token_embd.weight": [tokens, WIDTH], "output_norm.weight": [WIDTH]}
    if architecture == "qwen2":
        layer |= {"attn_q.bias": [queries], "attn_k.bias": [keys], "attn_v.bias": [keys]}
    if architecture == "qwen3":
        layer |= {f"attn_{each}_norm.weight": [head_size] for each in "qk"}
    if architecture == "llama":
        shapes |= {"output.weight": [tokens, WIDTH], "rope_freqs.weight": [head_size // 2]}
    return shapes | {f"blk.{at}.{n}": shape for at in range(LAYERS) for n, shape in layer.items()}


def _add_byte_level(writer, splitting, more_tokens):
    """Trained without splitting, so that its merges cross wherever a wrong splitting would let."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    to_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = to_bytes
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=512,
        initial_alphabet=to_bytes.alphabet(),
        special_tokens=["<|begin|>", "<|end|>", "<|turn|>"],
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT[at : at + 3] for at in range(len(TEXT))], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitting)
    writer.add_token_list([*tokens, *more_tokens])
    writer.add_token_types([3] * 3 + [1] * (len(tokens) - 3) + list(more_tokens.values()))
    writer.add_token_merges(list(map(" ".join, model["merges"])))
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    return len(tokens) + len(more_tokens)


def _add_sentencepiece(writer):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.replace("请", "").splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=384,
        byte_fallback=True,
        control_symbols=["<|turn|>"],
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(len(pieces))
    kinds = {2: pieces.is_unknown, 3: pieces.is_control, 6: pieces.is_byte}
    writer.add_tokenizer_model("llama")
    writer.add_token_list([pieces.id_to_piece(each) for each in ids])
    writer.add_token_scores([pieces.get_score(each) for each in ids])
    writer.add_token_types([next((k for k, fits in kinds.items() if fits(i)), 1) for i in ids])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    return len(ids)
