"""Turn a stream of tokens into text, never splitting a character."""

from collections.abc import Collection, Sequence

from ovswap.chat.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4
_MAX_PENDING_TOKENS = 32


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
        # Context that began inside a character would garble the bytes that follow it.
        tails = [list(preceding[-length:]) for length in range(_CONTEXT_TOKENS, 0, -1)]
        self._context = next((t for t in tails if _INCOMPLETE not in tokenizer.decode(t)), tails[0])
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        if token in self._hidden:
            return ""
        self._pending.append(token)
        text = self._pending_text()
        if not text or (text.endswith(_INCOMPLETE) and len(self._pending) < _MAX_PENDING_TOKENS):
            return ""
        self._context, self._pending = self._pending, []
        return text

    def flush(self) -> str:
        text = self._pending_text() if self._pending else ""
        self._pending = []
        return text

    def _pending_text(self) -> str:
        context = self._tokenizer.decode(self._context)
        whole = self._tokenizer.decode(self._context + self._pending)
        if whole.startswith(context):
            return whole[len(context) :]
        # Byte-fallback decoders garble a whole run of bytes when any of it is not a character.
        return self._tokenizer.decode(self._pending)
