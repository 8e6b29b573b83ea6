"""The table of llama.cpp's routes, and the handlers of those that generate nothing."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import Field, StrictInt
from starlette.requests import Request
from starlette.responses import Response

from ovswap import __version__
from ovswap.api.http.bodies import read_json
from ovswap.api.http.context import runtime_of
from ovswap.api.http.converting import waiting_in_comments
from ovswap.api.http.replies import event, json_reply
from ovswap.api.http.route_docs import EVENTS, JSON, RouteDoc
from ovswap.api.http.routing import Handler, add_model_route
from ovswap.api.llama_cpp.completion import error_body, infill, native_completion
from ovswap.api.openai.retrieval import EmbeddingRequest, embed_as_asked, embeddings
from ovswap.inference.prompting.tokenizing import check_tokens, tokenize_mixed
from ovswap.inference.request_context import RequestContext, TextContext
from ovswap.inference.requests.sampling import SamplingFields
from ovswap.inference.requests.validation import Body, validate
from ovswap.protocol.base import ENCODER_TASKS, Task
from ovswap.runtime.chat_templates import templates_of
from ovswap.runtime.core import Runtime
from ovswap.runtime.models.model import Model

_MAX_TOKENS = 1 << 20
_TOKEN_TASKS: list[Task] = ["text", *ENCODER_TASKS]


class ModelRequest(Body):
    model: str


class NativeTokenizeRequest(ModelRequest):
    synonyms = {"prompt": "content", "text": "content", "add_special_tokens": "add_special"}

    content: str | list[str | StrictInt] = ""
    add_special: bool = False
    parse_special: Literal[True] = True
    with_pieces: bool = False


async def native_tokenize(ctx: TextContext, body: NativeTokenizeRequest) -> Response:
    parts = [body.content] if isinstance(body.content, str) else body.content
    ids = await tokenize_mixed(ctx, parts, "content", add_special_tokens=body.add_special)
    if not body.with_pieces:
        return json_reply({"tokens": ids})
    pieces = [{"id": token, "piece": _as_piece(ctx.tokenizer.token_bytes(token))} for token in ids]
    return json_reply({"tokens": pieces})


def _as_piece(content: bytes) -> str | list[int]:
    try:
        return content.decode()
    except UnicodeDecodeError:  # Part of a character.
        return list(content)


class DetokenizeRequest(ModelRequest):
    tokens: list[StrictInt] = Field([], max_length=_MAX_TOKENS)


async def detokenize(ctx: TextContext, body: DetokenizeRequest) -> Response:
    check_tokens(ctx, body.tokens, "tokens")
    return json_reply({"content": await asyncio.to_thread(ctx.tokenizer.decode, body.tokens)})


class NativeEmbeddingRequest(EmbeddingRequest):
    """With `input` in place of `content`, this is OpenAI's route."""

    synonyms = {**EmbeddingRequest.synonyms, "content": "input"}

    content: Any = None


async def native_embeddings(ctx: RequestContext, body: NativeEmbeddingRequest) -> Response:
    if body.content is None and ctx.path.endswith("s"):
        return await embeddings(ctx, body)
    vectors, _ = await embed_as_asked(ctx, body)
    return json_reply([{"index": at, "embedding": [row]} for at, row in enumerate(vectors)])


async def properties(ctx: RequestContext, body: ModelRequest) -> Response:
    plan = ctx.plan
    return json_reply(
        {
            **_shared_properties(ctx, plan.facts.generation_defaults, plan.context_length),
            "total_slots": plan.profile.max_running,
            "model_path": str(plan.facts.folder),
            "chat_template": templates_of(ctx.model.spec, plan.facts).get("default", ""),
            "modalities": {"vision": plan.facts.vision, "audio": False},
            "bos_token": plan.facts.special_tokens.get("bos_token", ""),
            "eos_token": plan.facts.special_tokens.get("eos_token", ""),
        }
    )


async def unconverted_properties(ctx: RequestContext, body: ModelRequest) -> Response:
    """Those that the model's original files state."""
    preview, worker = await ctx.runtime.preview(ctx.model), ctx.model.spec.worker
    return json_reply(
        {
            **_shared_properties(ctx, preview.generation_defaults, preview.context_length),
            "total_slots": worker.tuning.max_sequences,
            "model_path": str(worker.path),
            "chat_template": preview.chat_template,
            "modalities": {"vision": False, "audio": False},
        }
    )


def _shared_properties(
    ctx: RequestContext, generation_defaults: Mapping[str, Any], context_length: int
) -> dict[str, Any]:
    fields = validate(SamplingFields, {}, ctx.defaults)
    defaults = fields.sampling(generation_defaults, max_tokens=context_length)
    shown = "temperature", "top_k", "top_p", "min_p"
    parameters = {name: getattr(defaults, name) or 0 for name in shown}
    parameters |= {"repeat_penalty": defaults.repetition_penalty}
    parameters |= {"repeat_last_n": defaults.penalty_window or -1}
    parameters |= {"n_predict": ctx.model.spec.options.max_tokens or -1}
    return {
        "default_generation_settings": {"n_ctx": context_length, "params": parameters},
        "model_alias": ctx.model.name,
        "build_info": f"ovswap {__version__}",
        "is_sleeping": ctx.runtime.status(ctx.model).state != "resident",
    }


_WAIT = waiting_in_comments(lambda error: event(error_body(error)))
HANDLERS = {
    "/completion": Handler(native_completion, ["text"], None, [JSON, EVENTS], unconverted=_WAIT),
    "/infill": Handler(infill, ["text"], None, [JSON, EVENTS], unconverted=_WAIT),
    "/tokenize": Handler(native_tokenize, _TOKEN_TASKS, {"tokens": []}),
    "/detokenize": Handler(detokenize, _TOKEN_TASKS, {"content": ""}),
    "/embedding": Handler(native_embeddings, ["embeddings"], reply=None),
    "/embeddings": Handler(native_embeddings, ["embeddings"], reply=None),
}

router = APIRouter(tags=["llama.cpp"])
add_model_route(
    router, "/props", Handler(properties, _TOKEN_TASKS, unconverted=unconverted_properties), "GET"
)


@router.get("/v1/health")
async def health_as_json() -> Response:
    return json_reply({"status": "ok"})


@router.post("/models/load")
@RouteDoc(body=ModelRequest)
async def load_named(request: Request) -> Response:
    return await _change(request, Runtime.load)


@router.post("/models/unload")
@RouteDoc(body=ModelRequest)
async def unload_named(request: Request) -> Response:
    return await _change(request, Runtime.unload)


async def _change(
    request: Request, change: Callable[[Runtime, Model], Awaitable[None]]
) -> Response:
    runtime, body = runtime_of(request), validate(ModelRequest, await read_json(request))
    await change(runtime, await runtime.find_model(body.model))
    return json_reply({"success": True})
