"""Turn a stream of tokens into text, never splitting a character."""

from collections.abc import Collection, Sequence

from ovswap.chat.tokenizer import Tokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4
_MAX_HELD_TOKENS = 32


class Detokenizer:
    """Gives the text that each generated token adds, holding back unfinished characters.

    A token's text depends on its neighbours, so new tokens are decoded after the last ones.
    `tokenizers.decoders.DecodeStream` works alike, but it cannot be flushed, raises on a stray
    byte after a whole character, and holds back any number of stray bytes, ever more slowly.
    """

    def __init__(
        self, tokenizer: Tokenizer, hidden: Collection[int], preceding: Sequence[int] = ()
    ) -> None:
        self._tokenizer = tokenizer
        self._hidden = hidden
        # Context that began inside a character would spoil the bytes that follow it.
        tails = [list(preceding[-length:]) for length in range(_CONTEXT_TOKENS, 0, -1)]
        self._shown = next((t for t in tails if _UNFINISHED not in tokenizer.decode(t)), tails[0])
        self._held: list[int] = []

    def push(self, token: int) -> str:
        if token in self._hidden:
            return ""
        self._held.append(token)
        text = self._held_text()
        if not text or (text.endswith(_UNFINISHED) and len(self._held) < _MAX_HELD_TOKENS):
            return ""
        self._shown, self._held = self._held, []
        return text

    def flush(self) -> str:
        text = self._held_text() if self._held else ""
        self._held = []
        return text

    def _held_text(self) -> str:
        shown = self._tokenizer.decode(self._shown)
        whole = self._tokenizer.decode(self._shown + self._held)
        # Byte-fallback decoders spoil a whole run of bytes when any of it is not a character.
        return (
            whole[len(shown) :] if whole.startswith(shown) else self._tokenizer.decode(self._held)
        )
