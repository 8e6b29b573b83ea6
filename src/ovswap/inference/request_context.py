"""A request and the model that it names, as the rest of this package takes them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ovswap.chat.tokenizer import Tokenizer
from ovswap.errors import BadRequest
from ovswap.inference.requests.validation import Body, Defaults, validate
from ovswap.protocol.base import Job, Task
from ovswap.runtime.client_scope import digest
from ovswap.runtime.core import Runtime
from ovswap.runtime.models.model import Model
from ovswap.runtime.monitoring.record import RequestRecord
from ovswap.runtime.planning.planner import WorkerPlan
from ovswap.runtime.processes.jobs import OutcomeT
from ovswap.runtime.request_state import RequestState
from ovswap.store.inspection import ModelFacts

_ABILITIES: dict[Task, str] = {
    "text": "generate text, at /v1/chat/completions and /v1/completions",
    "embeddings": "make embeddings, at /v1/embeddings",
    "rerank": "rerank documents, at /v1/rerank",
    "classification": "classify, at /v1/classify and /v1/models/NAME:predict",
    "entities": "find entities, at /v1/classify and /v1/models/NAME:predict",
    "transcription": "transcribe speech, at /v1/audio/transcriptions",
    "speech": "speak text, at /v1/audio/speech",
    "images": "make images, at /v1/images/generations",
    "tensors": "infer on tensors, at /v2/models/NAME/infer",
}


class CacheFields(Body):
    """vLLM's and llama.cpp's, which every dialect takes."""

    cache_salt: str = ""
    cache_prompt: bool = True


@dataclass(frozen=True)
class RequestContext:
    """One attempt at a request, bound to the model as it was when the attempt began."""

    runtime: Runtime
    model: Model
    model_name: str
    """As the client wrote it, which may be an alias."""
    state: RequestState
    path: str
    """What the client called. It is quoted in errors."""

    @property
    def record(self) -> RequestRecord:
        return self.state.record

    @property
    def plan(self) -> WorkerPlan:
        """Raises ModelUnavailable for a model that none of our workers can run."""
        return self.model.require_plan()

    @property
    def facts(self) -> ModelFacts:
        return self.plan.facts

    @property
    def defaults(self) -> Defaults:
        return self.model.spec.defaults

    @property
    def cache_owner(self) -> str:
        """Cached tokens are shared only within one client's scope and one adapter."""
        owner, adapter = self.state.scope.owner, self.model.adapter
        return digest(f"{owner} {adapter.stamp}".encode()) if adapter else owner

    def read_cache_fields(self, *places: Mapping[str, Any]) -> None:
        """`places` are the objects in the request where a client may have put them."""
        given: dict[str, Any] = {}
        for name in CacheFields.model_fields:
            values = [each[name] for each in places if each.get(name) is not None]
            if any(value != values[0] for value in values):
                raise BadRequest(f"{name} must be the same throughout a request", name)
            given |= {name: values[0]} if values else {}
        fields = validate(CacheFields, given, self.defaults)
        self.state.set_scope(replace(self.state.scope, salt=fields.cache_salt))
        self.state.cache_prompt = fields.cache_prompt

    def track(self) -> None:
        """List the request in the activity, the log and the metrics."""
        model = self.model
        self.runtime.activity.note_model(self.state, model.name, model.version, model.task)

    def require(self, *tasks: Task) -> Task:
        task = self.model.task or self.facts.task
        if task == "speech" and "tensors" in tasks and self.facts.voice:
            return "tensors"
        if task not in tasks:
            raise BadRequest(
                f"{self.model.name} cannot answer {self.path}; it can {_ABILITIES[task]}", "model"
            )
        return task

    async def run_job(self, job: Job, outcome: type[OutcomeT]) -> OutcomeT:
        """Run a job that has a single outcome."""
        async with self.runtime.jobs(self.model, self.state) as jobs:
            jobs.submit(job)
            return await jobs.next(outcome)

    async def with_tokenizer(self) -> "TextContext":
        if not self.facts.has_tokenizer:
            raise BadRequest(f"{self.model.name} reads no text, so it has no tokens", "model")
        return TextContext(**vars(self), tokenizer=await self.runtime.tokenizer(self.model))


@dataclass(frozen=True)
class TextContext(RequestContext):
    """The context of a request to a model that reads tokens."""

    tokenizer: Tokenizer
