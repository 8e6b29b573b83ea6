import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovswap.config.text_files import decode_text, read_text
from ovswap.errors import ConfigError

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
ANY_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\x1a"))


@given(ANY_TEXT, st.sampled_from(UNICODE))
def test_any_text_reads_back_from_any_unicode_encoding(text, encoding):
    assert decode_text(f"a: {text}".encode(encoding)) == f"a: {text}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-be"])
def test_a_byte_order_mark_is_not_part_of_the_text(encoding):
    assert decode_text("\ufeff模型: é\r\n".encode(encoding)) == "模型: é\n"


@pytest.mark.parametrize("text", ["é", "“x”", "Ærø", "½12", "§", "name: Größe € — naïve"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_few_accents_are_enough(text, encoding):
    assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", UNICODE[:3])
def test_an_empty_file_is_empty_even_with_a_byte_order_mark(encoding, caplog):
    assert decode_text("".encode(encoding)) == "" and not caplog.text


@pytest.mark.parametrize(
    "content",
    [
        bytes(range(255, -1, -1)),
        "a: 1".encode("utf-16-le"),
        "a: 1".encode("utf-16-be"),
        "a: 1".encode("utf-16")[:-1],
        "a: こんにちは、世界。".encode("shift-jis"),
    ],
)
def test_other_content_is_refused_with_the_cause(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ConfigError, match=r"is not text in UTF-8, .* with a byte-order mark"):
        read_text(tmp_path / "file")


@pytest.mark.parametrize("content", ["a: Привет".encode("cp1251"), "é".encode() + b"\xe9"])
def test_a_file_that_may_have_been_misread_gets_one_warning(tmp_path, content, caplog):
    (tmp_path / "file").write_bytes(content)
    assert read_text(tmp_path / "file") == read_text(tmp_path / "file")
    (warning,) = caplog.messages
    assert "file is not UTF-8, so it was read as Windows-1252" in warning
