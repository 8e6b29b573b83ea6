from typing import Any

from fastapi import APIRouter

from ovswap.api.openai.chat import ChatRequest, chat_completions
from ovswap.api.openai.completions import CompletionRequest, completions
from ovswap.api.openai.listing import list_models, retrieve_model
from ovswap.api.routing import Handler, add_model_route

PREFIXES = ("/v1", "/v3/v1", "/v3", "/v")
"""OpenAI's, OVMS's two, and llama-swap's short one."""

_HANDLERS: dict[str, Handler[Any] | None] = {
    "/chat/completions": Handler(("text",), ChatRequest, chat_completions),
    "/completions": Handler(("text",), CompletionRequest, completions),
    "/responses": None,
    "/messages": None,
    "/messages/count_tokens": None,
    "/embeddings": None,
    "/rerank": None,
    "/reranking": None,
    "/audio/speech": None,
    "/audio/transcriptions": None,
    "/images/generations": None,
    "/images/edits": None,
}

router = APIRouter(tags=["OpenAI"])
for path, handler in _HANDLERS.items():
    add_model_route(router, path, handler)
router.add_api_route("/models", list_models)
router.add_api_route("/models/{name:path}", retrieve_model)

unprefixed = APIRouter(tags=["OpenAI"])
for path in "/rerank", "/reranking":
    add_model_route(unprefixed, path, _HANDLERS[path])
