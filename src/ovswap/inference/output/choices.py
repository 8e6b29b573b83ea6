"""Turn one sequence's tokens into events that belong to no dialect."""

from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from ovswap.chat.detokenizer import Detokenizer
from ovswap.chat.replies.events import CallStart, Event, Reasoning, Text
from ovswap.chat.replies.parser import ReplyParser
from ovswap.chat.tokenizer import Tokenizer
from ovswap.inference.output.logprobs import TokenLogprob, token_logprob
from ovswap.inference.output.reply_schemas import GeneratedJson, JsonCollector
from ovswap.inference.prompting.prompts import Prompt
from ovswap.inference.requests.sampling import SamplingFields
from ovswap.protocol.text import FinishReason, Generate, Logprob, Tokens


@dataclass
class Piece:
    """The next delta of one choice. Its last piece has a finish reason."""

    choice: int
    events: list[Event] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)
    finish: FinishReason | Literal["tool_calls"] | None = None

    @property
    def reasoning(self) -> str:
        return "".join(event.text for event in self.events if isinstance(event, Reasoning))

    @property
    def text(self) -> str:
        return "".join(event.text for event in self.events if isinstance(event, Text))


class Choice:
    """One of a request's replies. It reads its job's tokens, ends at a stop string, and parses the
    text into reasoning, answer and calls."""

    def __init__(
        self,
        index: int,
        job: Generate,
        fields: SamplingFields,
        tokenizer: Tokenizer,
        prompt: Prompt,
        *,
        include_hidden: bool = False,
        prefill_only: bool = False,
    ) -> None:
        """With `include_hidden`, tokens that the text leaves out have their logprobs too. With
        `prefill_only`, the reply is empty, whatever the job generates."""
        reply = prompt.reply
        self.index = index
        self.job = job
        """It is replaced when the thinking budget runs out, and has to be submitted again."""
        self._first_job = job
        self.prompt_tokens = len(job.prompt)
        self.cached_tokens = self.reasoning_tokens = 0
        self.ids: list[int] = []
        self.stops = fields.new_stops()
        self._tokenizer = tokenizer
        self._include_hidden, self._prefill_only = include_hidden, prefill_only
        self._own_stop_tokens = set(fields.stop_token_ids)
        """With `ignore_eos` a worker stops at no token, so the request's own are checked here."""
        self._echo, self._budget = prompt.echo, prompt.budget
        self._max_calls = 1 if reply and reply.has_one_call else None
        self._calls = 0
        self._json = JsonCollector()
        self._is_raw = not fields.skip_special_tokens
        self._parser = ReplyParser(reply) if reply and reply.delimiters else None
        shows_ends = job.sampling.ignore_eos and self._is_raw
        self._hidden = set(fields.stop_token_ids if shows_ends else job.sampling.stop_token_ids)
        if fields.skip_special_tokens:
            needed = " ".join([reply.delimiters if reply else "", *fields.stop_strings])
            self._hidden |= {
                token for token, text in tokenizer.special_tokens.items() if text not in needed
            }
        preceding = () if reply and not reply.continues else job.prompt
        self._detokenizer = Detokenizer(tokenizer, self._hidden, preceding)

    def read(self, tokens: Tokens) -> Piece:
        piece, job = Piece(self.index), self.job
        if not self.ids:
            self._begin(piece, tokens)
        # GenAI counts a picture's tokens only when the reply ends.
        if tokens.prompt_tokens and job is self._first_job:
            self.prompt_tokens = tokens.prompt_tokens
        if self._prefill_only:
            tokens = replace(tokens, ids=[], finish=tokens.finish and "length")
        for position, token in enumerate(tokens.ids):
            is_hidden = token in self._hidden
            if tokens.logprobs and (self._include_hidden or not is_hidden):
                piece.logprobs.append(self._logprob(token, tokens.logprobs[position], is_hidden))
            self._take(piece, token)
            if not piece.finish and token not in job.sampling.stop_token_ids:
                self._enforce_thinking_budget(piece)
            if piece.finish or self.job is not job:
                break
        else:
            piece.finish = tokens.finish
        if piece.finish:
            self._end(piece)
        return piece

    def completed_by(self, piece: Piece) -> list[GeneratedJson]:
        """The calls or the answer that its latest piece has made whole."""
        whole_calls = self._parser.calls if self._parser else 0
        has_ended = piece.finish in ("stop", "tool_calls")
        return self._json.completed(whole_calls, has_ended=has_ended)

    def _begin(self, piece: Piece, tokens: Tokens) -> None:
        self.cached_tokens = tokens.cached_tokens
        if self.job.sampling.prompt_logprobs:
            first, *rest = self.job.prompt
            piece.prompt_logprobs = [TokenLogprob(first, self._tokenizer.token_bytes(first), None)]
            piece.prompt_logprobs += map(self._logprob, rest, tokens.prompt_logprobs)
        self._write(piece, self._echo)
        self._echo = ""

    def _take(self, piece: Piece, token: int) -> None:
        self.ids.append(token)
        piece.ids.append(token)
        self._write(piece, self.stops.push(self._detokenizer.push(token)))
        if self.stops.matched or token in self._own_stop_tokens:
            piece.finish = "stop"

    def _end(self, piece: Piece) -> None:
        rest = ""
        if not self.stops.matched:
            rest = self.stops.push(self._detokenizer.flush()) + self.stops.flush()
        self._write(piece, rest, last=True)
        if self.stops.matched:
            piece.finish = "stop"
        if piece.finish == "stop" and self._parser and self._parser.calls and not self._is_raw:
            piece.finish = "tool_calls"

    def _write(self, piece: Piece, text: str, *, last: bool = False) -> None:
        plain: list[Event] = [Text(text)] if text else []
        events = self._parser.push(text, last=last) if self._parser else plain
        if any(isinstance(event, Reasoning) for event in events):
            self.reasoning_tokens = len(self.ids)  # Reasoning comes first.
        for event in events:
            self._calls += isinstance(event, CallStart)
            if self._max_calls and self._calls > self._max_calls:
                piece.finish = "stop"
                continue
            self._json.add(event)
            piece.events += [] if self._is_raw else [event]
        piece.events += plain if self._is_raw else []

    def _enforce_thinking_budget(self, piece: Piece) -> None:
        """Once the budget is spent, close the reasoning and continue in a new job. That needs
        no support from the engine."""
        budget, job = self._budget, self.job
        if not (budget and self._parser and self._parser.is_reasoning):
            return
        if len(self.ids) < budget.tokens:
            return
        self._budget = None
        closing = self._tokenizer.encode(budget.closing, add_special_tokens=False)
        if (max_tokens := job.sampling.max_tokens - len(self.ids) - len(closing)) < 1:
            piece.finish = "length"
            return
        for token in closing:
            self._take(piece, token)
        min_tokens = min(max_tokens, max(0, job.sampling.min_tokens - len(self.ids)))
        sampling = replace(
            job.sampling, max_tokens=max_tokens, min_tokens=min_tokens, constraint=budget.constraint
        )
        text = job.text and job.text + self._tokenizer.decode(self.ids)
        self.job = replace(job, prompt=job.prompt + self.ids, text=text, sampling=sampling)

    def _logprob(self, token: int, logprob: Logprob, is_hidden: bool = False) -> TokenLogprob:
        return token_logprob(
            self._tokenizer, token, logprob, self.job.sampling, is_hidden=is_hidden
        )
