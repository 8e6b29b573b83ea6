"""The table of Ollama's routes, with its embeddings and its probes."""

from collections.abc import Collection
from typing import Annotated, Any, get_args

from fastapi import APIRouter
from pydantic import Field
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ovswap.api.http.replies import json_reply
from ovswap.api.http.route_docs import JSON, LINES
from ovswap.api.http.routing import Handler
from ovswap.api.ollama import generating, listing, store
from ovswap.api.ollama.envelope import durations
from ovswap.api.ollama.input import LoadingRequest
from ovswap.inference.embedding import MAX_TEXTS, EmbeddingFields, embed, normalized
from ovswap.inference.embedding_prompts import PromptFields
from ovswap.inference.request_context import RequestContext
from ovswap.protocol.base import Task

PREFIXES = ("", "/ollama")
MATCHED_RELEASE = "0.13.4"
"""The release of Ollama whose API this is. Codex wants at least this one, for `/v1/responses`."""


class _PromptedRequest(LoadingRequest, PromptFields):
    @classmethod
    def translated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Ollama's clients can add fields only to `options`."""
        options = given if isinstance(given := fields.get("options"), dict) else {}
        own = {name: options[name] for name in PromptFields.model_fields if name in options}
        return super().translated(own | fields)


class OllamaEmbedRequest(_PromptedRequest):
    input: str | Annotated[list[str], Field(max_length=MAX_TEXTS)] = []
    truncate: bool = True
    dimensions: int | None = Field(None, ge=0)


async def ollama_embed(ctx: RequestContext, body: OllamaEmbedRequest) -> Response:
    texts = [body.input] if isinstance(body.input, str) and body.input else list(body.input)
    vectors, tokens = await _embed(ctx, body, texts, body.truncate, body.dimensions or None)
    reply = {"model": ctx.model_name, "embeddings": list(map(normalized, vectors))}
    return json_reply({**reply, **durations(ctx.record), "prompt_eval_count": tokens})


class OllamaEmbeddingsRequest(_PromptedRequest):
    prompt: str = ""


async def ollama_embeddings(ctx: RequestContext, body: OllamaEmbeddingsRequest) -> Response:
    vectors, _ = await _embed(ctx, body, [body.prompt] if body.prompt else [], True, None)
    return json_reply({"embedding": vectors[0] if vectors else []})


async def _embed(
    ctx: RequestContext,
    body: _PromptedRequest,
    texts: list[str],
    truncate: bool,
    dimensions: int | None,
) -> tuple[list[list[float]], int]:
    """With no texts, it only loads the model."""
    ctx.state.keep_alive = body.keep_alive
    if texts:
        prompt = body.model_dump(include=set(PromptFields.model_fields))
        fields = EmbeddingFields(truncate=truncate, dimensions=dimensions, **prompt)
        return await embed(ctx, texts, fields)
    async with ctx.runtime.lease(ctx.model, ctx.state):
        return [], 0


_CHAT = {"model": "", "message": {"role": "", "content": ""}, "done": True}
_GENERATED = {"model": "", "response": "", "done": True}
HANDLERS = {
    # With nothing to answer, these two load or unload a model of any kind.
    "/api/chat": Handler(
        generating.ollama_chat,
        get_args(Task),
        _CHAT,
        [JSON, LINES],
        unconverted=generating.while_converting,
    ),
    "/api/generate": Handler(
        generating.ollama_generate,
        get_args(Task),
        _GENERATED,
        [JSON, LINES],
        unconverted=generating.while_converting,
    ),
    "/api/embed": Handler(ollama_embed, ["embeddings"], {"model": "", "embeddings": [[0.0]]}),
    "/api/embeddings": Handler(ollama_embeddings, ["embeddings"], {"embedding": [0.0]}),
}

router = APIRouter(tags=["Ollama"])
for prefix in PREFIXES:
    for method, path, endpoint in (
        ("GET", "/api/tags", listing.ollama_tags),
        ("GET", "/api/ps", listing.ollama_running),
        ("POST", "/api/show", listing.ollama_show),
        ("POST", "/api/pull", store.ollama_pull),
        ("DELETE", "/api/delete", store.ollama_delete),
    ):
        router.add_api_route(
            prefix + path, endpoint, methods=[method], include_in_schema=not prefix
        )


@router.get("/ollama/api/version")
async def ollama_version() -> Response:
    return json_reply({"version": MATCHED_RELEASE})


@router.api_route("/ollama", methods=["GET", "HEAD"], include_in_schema=False)
@router.api_route("/ollama/", methods=["GET", "HEAD"], include_in_schema=False)
async def greeting() -> Response:
    return PlainTextResponse("Ollama is running")  # Clients compare these very words.


class AsOllama:
    """On Ollama's own ports, the two routes that it shares with ours answer as its do."""

    def __init__(self, app: ASGIApp, ports: Collection[int]) -> None:
        self._app = app
        self._ports = ports

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("path") in ("/", "/api/version") and scope["server"][1] in self._ports:
            scope = {**scope, "path": "/ollama" + scope["path"]}
        await self._app(scope, receive, send)
