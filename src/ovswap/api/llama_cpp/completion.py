"""POST /completion and /infill, and llama.cpp's errors."""

from collections import defaultdict
from typing import Annotated, Any

from pydantic import Field, StrictInt
from starlette.responses import Response

from ovswap.api.http.failures import error_type
from ovswap.api.http.replies import EventStream, event, json_reply
from ovswap.api.openai.envelope import llama_cpp_timings
from ovswap.chat.markers import LineStops, StopStrings
from ovswap.chat.tokenizer import Tokenizer
from ovswap.errors import ContextExceeded, OvswapError
from ovswap.inference.continuation import check_count
from ovswap.inference.output.choices import Piece
from ovswap.inference.output.generation import Generation
from ovswap.inference.prompting.infill import infill_prompt
from ovswap.inference.prompting.prompts import Prompt
from ovswap.inference.prompting.tokenizing import tokenize, tokenize_mixed
from ovswap.inference.request_context import TextContext
from ovswap.inference.requests.structured_outputs import ConstrainedFields
from ovswap.inference.requests.validation import Body

_MAX_FILES = 1000


def error_body(error: OvswapError) -> dict[str, Any]:
    kind = {404: "not_found_error", 503: "unavailable_error"}.get(error.status, error_type(error))
    if isinstance(error, ContextExceeded):
        kind = "exceed_context_size_error"
    return {"error": {"code": error.status, "message": str(error), "type": kind}}


class _Options(ConstrainedFields):
    synonyms = {**ConstrainedFields.synonyms, "logprobs": "n_probs"}

    model: str
    max_tokens: int | None = Field(None, ge=0, description="Or `n_predict`; -1 for no limit.")
    stream: bool = False
    n_probs: int = Field(0, ge=0, le=20)
    n_indent: int = Field(0, ge=0)
    t_max_predict_ms: float = Field(0, ge=-1)
    return_tokens: bool = False
    response_fields: list[str] = Field([], max_length=100)
    text_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1000)

    @classmethod
    def translated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """`logit_bias` can name a text, which stands for each of its tokens."""
        fields = super().translated(fields)
        if isinstance(biases := fields.get("logit_bias"), dict):
            texts = {
                t: bias for t, bias in biases.items() if isinstance(t, str) and not t.isdigit()
            }
            tokens = {token: bias for token, bias in biases.items() if token not in texts}
            fields |= {"text_bias": texts, "logit_bias": tokens}
        return fields

    def new_stops(self) -> StopStrings:
        if not (self.n_indent or self.t_max_predict_ms > 0):
            return super().new_stops()
        return LineStops(self.stop_strings, self.n_indent, max(0, self.t_max_predict_ms) / 1000)


class PromptObject(Body):
    unsupported = {"multimodal_data": ()}

    prompt_string: str


Mixed = list[str | StrictInt]


class NativeCompletionRequest(_Options):
    prompt: str | PromptObject | list[str | StrictInt | Mixed | PromptObject]

    @property
    def prompts(self) -> list[Mixed]:
        """A list with a token id in it is one prompt. Any other list is several."""
        given = self.prompt if isinstance(self.prompt, list) else [self.prompt]
        each = [[p.prompt_string] if isinstance(p, PromptObject) else p for p in given]
        prompts: list[Mixed] = [[*p] if isinstance(p, list) else [p] for p in each]
        is_one = any(isinstance(part, int) for part in given)
        return [[part for prompt in prompts for part in prompt]] if is_one else prompts


class OtherFile(Body):
    filename: str = "tmp"
    text: str


class InfillRequest(_Options):
    input_prefix: str
    input_suffix: str
    input_extra: list[OtherFile] = Field([], max_length=_MAX_FILES)
    prompt: str = ""


async def native_completion(ctx: TextContext, body: NativeCompletionRequest) -> Response:
    check_count(len(body.prompts))
    prompts = [
        Prompt(await tokenize_mixed(ctx, parts, "prompt", add_special_tokens=True))
        for parts in body.prompts
    ]
    return await _answer(ctx, body, prompts)


async def infill(ctx: TextContext, body: InfillRequest) -> Response:
    others = [(each.filename, each.text) for each in body.input_extra]
    prompt = await infill_prompt(ctx, body.input_prefix, body.input_suffix, others, body.prompt)
    return await _answer(ctx, body, [prompt])


async def _answer(ctx: TextContext, body: _Options, prompts: list[Prompt]) -> Response:
    for text, bias in body.text_bias.items():
        body.logit_bias |= dict.fromkeys(await tokenize(ctx, text, add_special_tokens=False), bias)
    generation = Generation(
        ctx,
        prompts,
        body,
        max_tokens=1 if body.max_tokens == 0 else body.max_tokens,  # As llama.cpp does.
        logprobs=body.n_probs or None,
        include_hidden=True,
        constraint=body.constraint(),
    )
    reply = _Reply(body, generation, ctx.tokenizer, prompts)
    if body.stream:
        return EventStream(generation.encoded(reply.events), lambda e: event(error_body(e)))
    results = [reply.last(piece) for piece in await generation.whole()]
    return json_reply(results[0] if len(results) == 1 else results)


class _Reply:
    """Writes a generation as llama.cpp's results, whole or as events."""

    def __init__(
        self, body: _Options, generation: Generation, tokenizer: Tokenizer, prompts: list[Prompt]
    ) -> None:
        self._body = body
        self._generation = generation
        self._tokenizer = tokenizer
        self._prompts = prompts
        self._has_new_line: defaultdict[int, bool] = defaultdict(bool)

    def events(self, piece: Piece) -> bytes:
        more = event(self._more(piece)) if piece.ids or piece.text else b""
        ending = Piece(piece.choice, finish=piece.finish)
        return more + (event(self.last(ending)) if piece.finish else b"")

    def last(self, piece: Piece) -> dict[str, Any]:
        body, choice = self._body, self._generation.choices[piece.choice]
        sampling, word = choice.job.sampling, choice.stops.matched
        is_cut = piece.finish == "length"
        settings = body.model_dump(include={"stop", "stream", "n_probs", "ignore_eos"})
        for name in "seed", "temperature", "top_p", "min_p":
            settings[name] = getattr(sampling, name)
        result = self._more(piece) | {
            "tokens": piece.ids if body.return_tokens else [],
            "stop": True,
            "model": body.model,
            "prompt": self._tokenizer.decode(self._prompts[piece.choice // body.n].ids),
            "generation_settings": {**settings, "n_predict": sampling.max_tokens},
            "has_new_line": self._has_new_line[piece.choice],
            "truncated": is_cut and (body.max_tokens is None or len(choice.ids) < body.max_tokens),
            "stop_type": "limit" if is_cut else "word" if word else "eos",
            "stopping_word": word or "",
            "tokens_cached": choice.cached_tokens,
            "timings": llama_cpp_timings(self._generation),
        }
        return _only(result, body.response_fields) if body.response_fields else result

    def _more(self, piece: Piece) -> dict[str, Any]:
        choice = self._generation.choices[piece.choice]
        self._has_new_line[piece.choice] |= "\n" in piece.text
        logprobs = [each.as_json() for each in piece.logprobs]
        return {
            "index": piece.choice,
            "content": piece.text,
            "tokens": piece.ids,
            "stop": False,
            "tokens_predicted": len(choice.ids),
            "tokens_evaluated": choice.prompt_tokens,
        } | ({"completion_probabilities": logprobs} if logprobs else {})


def _only(result: dict[str, Any], paths: list[str]) -> dict[str, Any]:
    """A path such as `timings/prompt_n` keeps that whole name. Unknown ones are left out."""
    chosen = {}
    for path in paths:
        value: Any = result
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            chosen[path] = value
    return chosen
