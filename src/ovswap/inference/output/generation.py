"""Run prompts on a model, streamed or whole."""

import contextlib
import functools
import itertools
from collections.abc import AsyncGenerator, Callable, Sequence

import msgspec

from ovswap.chat.end_tokens import spelled_end_tokens
from ovswap.chat.tokenizer import Tokenizer
from ovswap.errors import BadRequest
from ovswap.inference.output.buffering import read_ahead
from ovswap.inference.output.choices import Choice, Piece, Prompt
from ovswap.inference.output.reply_schemas import ReplySchemas
from ovswap.inference.output.timings import Timings
from ovswap.inference.prompting.prompts import room_for_reply
from ovswap.inference.prompting.tokenizing import check_tokens
from ovswap.inference.request_context import RequestContext
from ovswap.inference.requests.sampling import SamplingFields
from ovswap.inference.retrying import retry_after_crash
from ovswap.protocol.constraints import Constraint
from ovswap.protocol.text import Generate, Tokens
from ovswap.store.inspection import ModelFacts

MAX_SEQUENCES = 1024

_PIECE_BYTES = 500
_CHANCE_BYTES = 200
_MAX_CHANCES = 1_000_000
"""For the prompts of one request, since they come all at once."""


def stop_tokens(facts: ModelFacts, tokenizer: Tokenizer, prompt: Prompt) -> tuple[int, ...]:
    end_token = tokenizer.token_id(facts.special_tokens.get("eos_token", ""))
    turn_end = tokenizer.token_id(prompt.turn_end or "")
    spelled = spelled_end_tokens(tokenizer) if facts.is_from_gguf else ()
    tokens = end_token, *facts.stop_token_ids, *spelled, turn_end, *prompt.more_stops
    return tuple(dict.fromkeys(token for token in tokens if token is not None))


class Generation:
    """`n` choices for each prompt. Making one checks the request; nothing runs until `pieces`."""

    def __init__(
        self,
        call: RequestContext,
        tokenizer: Tokenizer,
        prompts: Sequence[Prompt],
        fields: SamplingFields,
        *,
        max_tokens: int | None,
        logprobs: int | None = None,
        scores_prompt: bool = False,
        scores_hidden: bool = False,
        constraint: Constraint | None = None,
    ) -> None:
        """`logprobs` is how many alternatives to give for each token, beside its own chance.
        With `scores_hidden`, every token that is counted has one, even an end token. A
        `max_tokens` of 0 only reads the prompts."""
        self._call = call
        self.pace = Timings()
        self._per_prompt = fields.n
        self._schemas = ReplySchemas(call, fields)
        facts = call.model.usable().facts
        most_beams = call.model.spec.options.max_beams
        scored = sum(len(prompt.ids) for prompt in prompts) * fields.n * (1 + (logprobs or 0))
        if scores_prompt and scored > _MAX_CHANCES:
            raise BadRequest(f"{scored:,} logprobs were asked for; the most is {_MAX_CHANCES:,}")
        if (count := len(prompts) * fields.n) > MAX_SEQUENCES:
            raise BadRequest(
                f"{count} completions were asked for; the most is {MAX_SEQUENCES}", "n"
            )
        self._makers: list[Callable[[], Choice]] = []
        for prompt, number in itertools.product(prompts, range(fields.n)):
            own, wanted = prompt.fields or fields, prompt.max_tokens or max_tokens
            if own.best_of > 1 and not own.n <= own.best_of <= most_beams:
                raise BadRequest(f"best_of must be between n ({own.n}) and {most_beams}", "best_of")
            check_tokens(call, tokenizer, own.logit_bias, "logit_bias")
            check_tokens(call, tokenizer, own.stop_token_ids, "stop_token_ids")
            room = room_for_reply(call, len(prompt.ids), wanted)
            if wanted == 0:  # GenAI cannot read a prompt without writing a token.
                room = 0 if scores_prompt else 1
            sampling = own.sampling(
                facts.generation_defaults,
                max_tokens=room,
                stop_token_ids=stop_tokens(facts, tokenizer, prompt),
                logprobs=logprobs,
                choice=number,
                constraint=constraint,
            )
            text = (
                tokenizer.decode(prompt.ids)
                if facts.vision and prompt.text is None
                else prompt.text
            )
            job = Generate(
                prompt=prompt.ids,
                sampling=msgspec.structs.replace(sampling, prompt_logprobs=scores_prompt),
                text=text,
                images=prompt.images,
                owner=call.cache_owner,
                cache_prompt=call.state.cache_prompt,
                adapter=call.model.adapter,
            )
            make = functools.partial(Choice, scores_hidden=scores_hidden, only_reads=wanted == 0)
            self._makers.append(
                functools.partial(make, len(self._makers), job, own, tokenizer, prompt)
            )
        self.choices = [make() for make in self._makers]
        call.runtime.activity.note_prompt(call.record, lambda: tokenizer.decode(prompts[0].ids))

    @property
    def prompt_tokens(self) -> int:
        return sum(choice.prompt_tokens for choice in self.choices[:: self._per_prompt])

    @property
    def cached_tokens(self) -> int:
        return sum(choice.cached_tokens for choice in self.choices[:: self._per_prompt])

    @property
    def completion_tokens(self) -> int:
        return sum(len(choice.ids) for choice in self.choices)

    @property
    def reasoning_tokens(self) -> int:
        return sum(choice.reasoning_tokens for choice in self.choices)

    @property
    def stop_string(self) -> str | None:
        """The one that ended the first choice."""
        return self.choices[0].stops.matched

    def pieces(self) -> AsyncGenerator[Piece, None]:
        return read_ahead(self._streamed(), _size_of)

    async def whole(self) -> list[Piece]:
        return await retry_after_crash(self._call, self._whole)

    async def _streamed(self) -> AsyncGenerator[Piece, None]:
        if self._schemas.may_well_be_broken:  # Then no client should see it before it is checked.
            for piece in await self.whole():
                yield piece
            return

        async def begin() -> tuple[Piece, AsyncGenerator[Piece, None]]:
            pieces = self._attempt()
            return await anext(pieces), pieces

        # The client may have seen the first piece, so a later crash is not retried.
        first, rest = await retry_after_crash(self._call, begin)
        async with contextlib.aclosing(rest):
            yield first
            async for piece in rest:
                yield piece

    async def _whole(self) -> list[Piece]:
        wholes = [Piece(choice.index) for choice in self.choices]
        async with contextlib.aclosing(self._attempt()) as pieces:
            async for piece in pieces:
                whole = wholes[piece.choice]
                whole.events += piece.events
                whole.ids += piece.ids
                whole.chances += piece.chances
                whole.prompt_chances += piece.prompt_chances
                whole.finish = piece.finish
        return wholes

    async def _attempt(self) -> AsyncGenerator[Piece, None]:
        record = self._call.record
        if self._call.state.was_retried:
            self.choices = [make() for make in self._makers]
        record.prompt_tokens, record.completion_tokens = self.prompt_tokens, 0
        await self._schemas.check_themselves()
        async with self._call.runtime.jobs(self._call.model, self._call.state) as jobs:
            for choice in self.choices:
                await self._try_constraint(choice.job)
            self.pace = Timings()
            choices = {jobs.submit(choice.job): choice for choice in self.choices}
            unsent: dict[int, list[int]] = {}
            while jobs.open:
                tokens = await jobs.next(Tokens)
                self.pace.note(tokens)
                choice = choices[tokens.job]
                job, piece = choice.job, choice.read(tokens)
                record.completion_tokens += len(piece.ids)
                if piece.finish:
                    jobs.cancel(tokens.job)
                    record.prompt_tokens = self.prompt_tokens
                    record.cached_tokens = self.cached_tokens
                elif choice.job is not job:
                    jobs.cancel(tokens.job)
                    await self._try_constraint(choice.job)
                    choices[jobs.submit(choice.job)] = choice
                await self._schemas.check(choice.completed_by(piece))
                if piece.events or piece.chances or piece.prompt_chances or piece.finish:
                    piece.ids[:0] = unsent.pop(piece.choice, ())
                    yield piece
                else:
                    unsent.setdefault(piece.choice, []).extend(piece.ids)

    async def _try_constraint(self, job: Generate) -> None:
        """Only once the model is loaded, since it may have fallen back to another engine."""
        if job.sampling.constraint:
            call = self._call
            plan, engine = call.model.usable(), call.runtime.status(call.model).engine
            await call.runtime.checkers.try_constraint(
                job.sampling, plan, engine or plan.load.engine, call.state.scope.owner
            )


def _size_of(piece: Piece) -> int:
    chances = (*piece.chances, *piece.prompt_chances)
    return _PIECE_BYTES + _CHANCE_BYTES * sum(1 + len(each.top) for each in chances)
