import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from ovswap.chat.detokenizer import Detokenizer
from ovswap.chat.markers import LineStops, StopStrings
from ovswap.chat.templates import render_chat
from ovswap.chat.tokenizer import Tokenizer
from ovswap.errors import BadRequest

TEXTS = st.text(st.sampled_from("ab é漢🙂\n👩‍👩‍👧"), max_size=30)


@pytest.fixture(scope="module")
def byte_level():
    """GPT-2's kind, with tokens that end one character and begin the next."""
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=272, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["ab é漢🙂\n", "漢漢漢 🙂🙂 a b"], trainer)
    return Tokenizer(backend.to_str().encode())


@pytest.fixture(scope="module")
def sentencepiece():
    """Llama's kind: spaces are part of a word, and unknown characters are spelled in bytes."""
    pieces = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    backend = Backend(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = (
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    )
    backend.decoder = decoders.Sequence(list(steps))
    return Tokenizer(backend.to_str().encode())


@given(TEXTS)
def test_streamed_text_is_whole_characters(byte_level, sentencepiece, text):
    for tokenizer in byte_level, sentencepiece:
        detokenizer = Detokenizer(tokenizer, hidden=())
        pieces = [detokenizer.push(t) for t in tokenizer.encode(text, add_special_tokens=False)]
        assert "".join(pieces) + detokenizer.flush() == text


@given(TEXTS, st.integers(0))
def test_a_continuation_is_the_rest_of_the_text(byte_level, sentencepiece, text, cut):
    for tokenizer in byte_level, sentencepiece:
        ids = tokenizer.encode(text, add_special_tokens=False)
        cuts = [at for at in range(len(ids) + 1) if text.startswith(tokenizer.decode(ids[:at]))]
        at = cuts[cut % len(cuts)]
        detokenizer = Detokenizer(tokenizer, (), ids[:at])
        rest = "".join(map(detokenizer.push, ids[at:])) + detokenizer.flush()
        assert tokenizer.decode(ids[:at]) + rest == text


@given(st.lists(st.integers(0, 259), max_size=30))
def test_any_tokens_stream_as_they_decode(byte_level, sentencepiece, ids):
    def streamed(tokenizer):
        detokenizer = Detokenizer(tokenizer, hidden=())
        return "".join(map(detokenizer.push, ids)) + detokenizer.flush()

    assert streamed(byte_level) == byte_level.decode(ids)
    # One bad byte makes `decode` spoil its whole run, even characters that have been sent.
    if "\ufffd" not in (whole := sentencepiece.decode(ids)):
        assert streamed(sentencepiece) == whole
    else:
        assert "\ufffd" in streamed(sentencepiece)


def test_a_continuation_keeps_its_leading_space(sentencepiece):
    first, second = sentencepiece.encode("a a", add_special_tokens=False)
    assert Detokenizer(sentencepiece, (), [first]).push(second) == " a"


@given(TEXTS)
def test_token_bytes_add_up_to_the_text(byte_level, text):
    ids = byte_level.encode(text, add_special_tokens=False)
    assert b"".join(map(byte_level.token_bytes, ids)) == text.encode()


@given(
    st.lists(st.text("abc", max_size=4)),
    st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
)
def test_stop_strings_cut_at_the_same_place_wherever_text_is_split(pieces, stops):
    text, matcher, shown = "".join(pieces), StopStrings(stops), ""
    for piece in pieces:
        shown += matcher.push(piece)
        if matcher.matched:
            break
    ends = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    assert shown + matcher.flush() == (text[: min(ends)[1]] if ends else text)


def test_a_template_cannot_reach_python():
    with pytest.raises(BadRequest, match="unsafe"):
        render_chat("{{ ''.__class__.__mro__[1].__subclasses__() }}", {})


@pytest.mark.parametrize("size", [1, 2, 5, 100])
def test_a_line_that_is_indented_too_little_ends_the_text_wherever_it_is_split(size):
    text, stops, kept = "a\n    b\n\n\t\t  c\n  d\n    e", LineStops([], 4, 0), ""
    for start in range(0, len(text), size):
        kept += "" if stops.matched else stops.push(text[start : start + size])
    assert (kept, stops.matched) == ("a\n    b\n\n\t\t  c\n", "\n")
