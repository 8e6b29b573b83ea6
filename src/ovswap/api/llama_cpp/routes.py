"""The table of llama.cpp's routes, and the handlers of those that generate nothing."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import Field, StrictInt
from starlette.requests import Request
from starlette.responses import Response

from ovswap import __version__
from ovswap.api.http.bodies import read_json
from ovswap.api.http.context import runtime_of
from ovswap.api.http.replies import json_reply
from ovswap.api.http.routing import Handler, add_model_route
from ovswap.api.llama_cpp.completion import infill, native_completion
from ovswap.api.openai.retrieval import EmbeddingRequest, embed_as_asked, embeddings
from ovswap.inference.prompting.tokenizing import check_tokens, tokenize_mixed
from ovswap.inference.request_context import RequestContext
from ovswap.inference.requests.sampling import SamplingFields
from ovswap.inference.requests.validation import Body, validate
from ovswap.protocol.base import Task
from ovswap.runtime.chat_templates import templates_of
from ovswap.runtime.core import Runtime
from ovswap.runtime.models.model import Model

_MAX_TOKENS = 1 << 20
_TOKEN_TASKS: list[Task] = ["text", "embeddings", "rerank"]


class ModelRequest(Body):
    model: str


class NativeTokenizeRequest(ModelRequest):
    synonyms = {"prompt": "content", "text": "content", "add_special_tokens": "add_special"}

    content: str | list[str | StrictInt] = ""
    add_special: bool = False
    parse_special: Literal[True] = True
    with_pieces: bool = False


async def native_tokenize(call: RequestContext, body: NativeTokenizeRequest) -> Response:
    parts = [body.content] if isinstance(body.content, str) else body.content
    ids = await tokenize_mixed(call, parts, "content", add_special_tokens=body.add_special)
    if not body.with_pieces:
        return json_reply({"tokens": ids})
    tokenizer = await call.runtime.tokenizer(call.model)
    pieces = [{"id": token, "piece": _as_piece(tokenizer.token_bytes(token))} for token in ids]
    return json_reply({"tokens": pieces})


def _as_piece(content: bytes) -> str | list[int]:
    try:
        return content.decode()
    except UnicodeDecodeError:  # Part of a character.
        return list(content)


class DetokenizeRequest(ModelRequest):
    tokens: list[StrictInt] = Field([], max_length=_MAX_TOKENS)


async def detokenize(call: RequestContext, body: DetokenizeRequest) -> Response:
    tokenizer = await call.runtime.tokenizer(call.model)
    check_tokens(call, tokenizer, body.tokens, "tokens")
    return json_reply({"content": await asyncio.to_thread(tokenizer.decode, body.tokens)})


class NativeEmbeddingRequest(EmbeddingRequest):
    """With `input` in place of `content`, this is OpenAI's route."""

    synonyms = {**EmbeddingRequest.synonyms, "content": "input"}

    content: Any = None


async def native_embeddings(call: RequestContext, body: NativeEmbeddingRequest) -> Response:
    if body.content is None and call.path.endswith("s"):
        return await embeddings(call, body)
    vectors, _ = await embed_as_asked(call, body)
    return json_reply([{"index": at, "embedding": [row]} for at, row in enumerate(vectors)])


async def properties(call: RequestContext, body: ModelRequest) -> Response:
    plan = call.model.usable()
    usual = validate(SamplingFields, {}, call.defaults).sampling(
        plan.facts.generation_defaults,
        max_tokens=plan.context_length,
        stop_token_ids=(),
        logprobs=None,
        choice=0,
        constraint=None,
    )
    shown = "temperature", "top_k", "top_p", "min_p"
    parameters = {name: getattr(usual, name) or 0 for name in shown}
    parameters |= {"repeat_penalty": usual.repetition_penalty}
    parameters |= {"repeat_last_n": usual.penalty_window or -1}
    parameters |= {"n_predict": call.model.spec.options.max_tokens or -1}
    return json_reply(
        {
            "default_generation_settings": {"n_ctx": plan.context_length, "params": parameters},
            "total_slots": plan.profile.max_running,
            "model_alias": call.model.name,
            "model_path": str(plan.facts.folder),
            "chat_template": templates_of(call.model.spec, plan.facts).get("default", ""),
            "modalities": {"vision": plan.facts.vision, "audio": False},
            "build_info": f"ovswap {__version__}",
            "is_sleeping": call.runtime.status(call.model).state != "resident",
            **{
                f"{n}_token": plan.facts.special_tokens.get(f"{n}_token", "")
                for n in ("bos", "eos")
            },
        }
    )


HANDLERS = {
    "/completion": Handler(native_completion, ["text"]),
    "/infill": Handler(infill, ["text"]),
    "/tokenize": Handler(native_tokenize, _TOKEN_TASKS),
    "/detokenize": Handler(detokenize, _TOKEN_TASKS),
    "/embedding": Handler(native_embeddings, ["embeddings"]),
    "/embeddings": Handler(native_embeddings, ["embeddings"]),
}

router = APIRouter(tags=["llama.cpp"])
add_model_route(router, "/props", Handler(properties, _TOKEN_TASKS), "GET")


@router.get("/v1/health")
async def health_as_json() -> Response:
    return json_reply({"status": "ok"})


@router.post("/models/load")
async def load_named(request: Request) -> Response:
    return await _change(request, Runtime.load)


@router.post("/models/unload")
async def unload_named(request: Request) -> Response:
    return await _change(request, Runtime.unload)


async def _change(
    request: Request, change: Callable[[Runtime, Model], Awaitable[None]]
) -> Response:
    runtime, body = runtime_of(request), validate(ModelRequest, await read_json(request))
    await change(runtime, await runtime.find(body.model))
    return json_reply({"success": True})
