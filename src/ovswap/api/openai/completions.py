"""POST /v1/completions"""

import codecs
from typing import Any, cast

from pydantic import Field, StrictInt
from starlette.responses import Response

from ovswap.api.openai.envelope import ChoiceJson, CompletionFields, head_of, reply_with_choices
from ovswap.errors import BadRequest
from ovswap.inference.continuation import check_count
from ovswap.inference.output.choices import Piece
from ovswap.inference.output.generation import Generation
from ovswap.inference.output.logprobs import TokenLogprob
from ovswap.inference.prompting.infill import infill_prompt
from ovswap.inference.prompting.prompts import Prompt
from ovswap.inference.prompting.tokenizing import tokenize_mixed
from ovswap.inference.request_context import TextContext


class CompletionRequest(CompletionFields):
    prompt: str | list[str] | list[StrictInt] | list[list[StrictInt]]
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    suffix: str = ""
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[str] | list[list[int]]:
        if isinstance(self.prompt, str):
            return [self.prompt]
        if not self.prompt or isinstance(self.prompt[0], int):
            return [cast(list[int], self.prompt)]
        return self.prompt


async def completions(ctx: TextContext, body: CompletionRequest) -> Response:
    if body.suffix and body.echo:
        raise BadRequest("echo cannot be combined with a suffix", "echo")
    prompt_logprobs = body.echo and body.logprobs is not None
    if body.max_tokens == 0 and not prompt_logprobs:
        raise BadRequest("max_tokens can be 0 only with echo and logprobs", "max_tokens")
    check_count(len(body.prompts))
    prompts = [await _prompt(ctx, prompt, body) for prompt in body.prompts]
    generation = Generation(
        ctx,
        prompts,
        body,
        max_tokens=body.max_tokens,
        logprobs=body.logprobs,
        prompt_logprobs=prompt_logprobs,
        include_hidden=True,  # lm-evaluation-harness cuts off as many as it asked for.
        constraint=body.constraint(),
    )
    texts = [p if isinstance(p, str) else ctx.tokenizer.decode(p) for p in body.prompts]
    offsets = [_TextOffsets(len(text)) for text in texts for _ in range(body.n)]

    def as_choice(piece: Piece) -> ChoiceJson:
        prompt = texts[piece.choice // body.n]
        # A keep-alive may have echoed it already, before the request was retried.
        echoes = body.echo and ctx.state.opening.send_once(("echo", piece.choice))
        text = prompt + piece.text if echoes else piece.text
        logprobs = _logprobs(
            piece.prompt_logprobs + piece.logprobs, offsets[piece.choice].of(piece)
        )
        return {
            "index": piece.choice,
            "text": text,
            "logprobs": None if body.logprobs is None else logprobs,
            "finish_reason": piece.finish,
        }

    head = head_of("cmpl", "text_completion", ctx)
    return await reply_with_choices(head, generation, body, as_choice)


async def _prompt(ctx: TextContext, given: str | list[int], body: CompletionRequest) -> Prompt:
    if body.suffix:
        if not isinstance(given, str):
            raise BadRequest("a suffix needs a prompt that is text", "suffix")
        return await infill_prompt(ctx, given, body.suffix)
    parts = [given] if isinstance(given, str) else given
    special = body.add_special_tokens
    return Prompt(await tokenize_mixed(ctx, parts, "prompt", add_special_tokens=special))


class _TextOffsets:
    """Where each token begins in the prompt and the completion together, in characters."""

    def __init__(self, prompt_length: int) -> None:
        self._prompt_length = prompt_length
        self._length = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def of(self, piece: Piece) -> list[int]:
        in_prompt = self._advance(piece.prompt_logprobs)
        if in_prompt:  # Tokens can open with what the text does not have, such as a BOS.
            added, self._length = max(0, self._length - self._prompt_length), 0
            in_prompt = [max(0, offset - added) for offset in in_prompt]
        return in_prompt + [self._prompt_length + each for each in self._advance(piece.logprobs)]

    def _advance(self, logprobs: list[TokenLogprob]) -> list[int]:
        offsets = []
        for token in logprobs:
            offsets.append(self._length)
            self._length += 0 if token.is_hidden else len(self._decoder.decode(token.content))
        return offsets


def _logprobs(logprobs: list[TokenLogprob], offsets: list[int]) -> dict[str, Any]:
    return {
        "tokens": [token.text for token in logprobs],
        "token_logprobs": [token.logprob for token in logprobs],
        "top_logprobs": [
            None if each.logprob is None else _top_logprobs(each) for each in logprobs
        ],
        "text_offset": offsets,
    }


def _top_logprobs(token: TokenLogprob) -> dict[str, float | None]:
    """The chosen token is always among them. Of two with the same text, the likelier stays."""
    top: dict[str, float | None] = {}
    for each in *token.top, token:
        top.setdefault(each.text, each.logprob)
    return top
