"""Run prompts on a model and turn its tokens into events that belong to no dialect."""

import functools
import math
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field

from ovswap.api.calls import Call
from ovswap.api.prompts import room_for_reply
from ovswap.api.sampling import SamplingFields
from ovswap.errors import BadRequest
from ovswap.protocol import FinishReason, Generate, Sampling, Tokens
from ovswap.text.detokenizer import Detokenizer
from ovswap.text.markers import StopStrings
from ovswap.text.tokenizer import Tokenizer

_LEAST_LOGPROB = -9999.0
"""JSON has no infinity."""


@dataclass(frozen=True)
class TokenChance:
    content: bytes
    logprob: float

    @property
    def text(self) -> str:
        return self.content.decode(errors="replace")


@dataclass
class Piece:
    """More of one choice. Its last piece has a finish reason."""

    choice: int
    text: str = ""
    chances: list[TokenChance] = field(default_factory=list)
    finish: FinishReason | None = None


class _Choice:
    def __init__(
        self,
        index: int,
        prompt: list[int],
        sampling: Sampling,
        fields: SamplingFields,
        tokenizer: Tokenizer,
        continues_prompt: bool,
    ) -> None:
        self.index = index
        self.prompt = prompt
        self.sampling = sampling
        self.generated = 0
        self.stops = StopStrings(fields.stop_strings, keep_stop=fields.include_stop_str_in_output)
        self._tokenizer = tokenizer
        self._hidden = set(sampling.stop_token_ids)
        if fields.skip_special_tokens:
            self._hidden |= tokenizer.special_tokens.keys()
        self._stopping = {
            token
            for token in self._hidden
            if tokenizer.special_tokens.get(token) in fields.stop_strings
        }
        self._detokenizer = Detokenizer(tokenizer, self._hidden, prompt if continues_prompt else ())

    def job(self, number: int) -> Generate:
        return Generate(job=number, prompt=self.prompt, sampling=self.sampling)

    def read(self, tokens: Tokens) -> Piece:
        piece = Piece(self.index, finish=tokens.finish)
        for position, token in enumerate(tokens.ids):
            self.generated += 1
            if token in self._stopping:
                piece.finish = "stop"
                break
            if tokens.logprobs and token not in self._hidden:
                logprob = tokens.logprobs[position]
                logprob = max(logprob, _LEAST_LOGPROB) if math.isfinite(logprob) else _LEAST_LOGPROB
                piece.chances.append(TokenChance(self._tokenizer.token_bytes(token), logprob))
            piece.text += self.stops.push(self._detokenizer.push(token))
            if self.stops.matched:
                break
        if piece.finish and not self.stops.matched:
            piece.text += self.stops.push(self._detokenizer.flush()) + self.stops.flush()
        if self.stops.matched:
            piece.finish = "stop"
        return piece


class Generation:
    """`n` choices for each prompt. Making one checks the request; nothing runs until `pieces`."""

    def __init__(
        self,
        call: Call,
        tokenizer: Tokenizer,
        prompts: Sequence[list[int]],
        fields: SamplingFields,
        *,
        max_tokens: int | None,
        logprobs: bool = False,
        continues_prompt: bool = False,
    ) -> None:
        self._call = call
        facts = call.model.usable().facts
        most_beams = call.model.spec.options.max_beams
        if fields.best_of > 1 and not fields.n <= fields.best_of <= most_beams:
            raise BadRequest(f"best_of must be between n ({fields.n}) and {most_beams}", "best_of")
        end_token = tokenizer.token_id(facts.special_tokens.get("eos_token", ""))
        stop_ids = {*facts.stop_token_ids, *(() if end_token is None else (end_token,))}
        sampling = functools.partial(
            fields.sampling,
            facts.generation_defaults,
            stop_token_ids=tuple(stop_ids),
            logprobs=logprobs,
        )
        self._choices: list[_Choice] = []
        for prompt in prompts:
            most = room_for_reply(call, len(prompt), max_tokens)
            for number in range(fields.n):
                chosen = sampling(max_tokens=most, choice=number)
                index = len(self._choices)
                self._choices.append(
                    _Choice(index, prompt, chosen, fields, tokenizer, continues_prompt)
                )
        self.prompt_tokens = sum(map(len, prompts))

    @property
    def completion_tokens(self) -> int:
        return sum(choice.generated for choice in self._choices)

    async def pieces(self) -> AsyncGenerator[Piece, None]:
        async with self._call.runtime.jobs(self._call.model) as jobs:
            choices = {jobs.submit(choice.job): choice for choice in self._choices}
            while jobs.open:
                tokens = await jobs.next()
                piece = choices[tokens.job].read(tokens)
                if piece.finish:
                    jobs.cancel(tokens.job)
                if piece.text or piece.chances or piece.finish:
                    yield piece

    async def whole(self) -> list[Piece]:
        parts: list[list[Piece]] = [[] for _ in self._choices]
        async for piece in self.pieces():
            parts[piece.choice].append(piece)
        return [
            Piece(
                index,
                "".join(piece.text for piece in pieces),
                [chance for piece in pieces for chance in piece.chances],
                pieces[-1].finish,
            )
            for index, pieces in enumerate(parts)
        ]
