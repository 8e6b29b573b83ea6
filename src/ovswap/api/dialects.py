"""The table of dialects. Each is a folder that reads its requests and writes its replies."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from ovswap.api.anthropic import messages as anthropic
from ovswap.api.http.context import REQUEST_ID, record_of
from ovswap.api.http.failures import as_ovswap_error, plain_error_body
from ovswap.api.http.routing import PREFIXES, Handler
from ovswap.api.http.tracking import id_headers
from ovswap.api.kserve import v1, v2
from ovswap.api.llama_cpp import completion as llama_completion
from ovswap.api.llama_cpp import routes as llama_cpp
from ovswap.api.ollama import routes as ollama
from ovswap.api.openai import routes as openai
from ovswap.api.openai.envelope import error_body
from ovswap.errors import Cancelled, OvswapError


@dataclass(frozen=True)
class Dialect:
    """One family of routes, and the shape of its errors."""

    error_body: Callable[[OvswapError], Any]
    handlers: Mapping[str, Handler]
    """The POST routes whose body names the model. Each is served under every prefix."""
    routers: Sequence[APIRouter] = ()
    """Any other routes, with their whole paths."""
    prefixes: Sequence[str] = PREFIXES
    """The first is the one that the OpenAPI document shows."""
    other_paths: str = ""
    """A regular expression for more paths that it claims, beside its handlers'."""
    shared_paths: Sequence[str] = ()
    """Handlers' paths that it leaves for a later row to claim."""

    def claims(self, path: str) -> bool:
        """The first row to claim a path writes its errors, even a 401 or 404."""
        own = (prefix + each for prefix in self.prefixes for each in self.handlers)
        is_other = re.fullmatch(self.other_paths, path, re.DOTALL)
        return bool(is_other) or (path in own and path not in self.shared_paths)


DIALECTS = (
    Dialect(anthropic.error_body, anthropic.HANDLERS, other_paths=r".*/messages(/count_tokens)?"),
    # KServe's. OVMS writes errors in the same way, even on its copies of OpenAI's routes.
    Dialect(
        plain_error_body,
        {},
        [v1.router, v2.router],
        other_paths=r"(/v2|/v3/|/v1/config).*|.*:predict",
    ),
    Dialect(
        plain_error_body,
        ollama.HANDLERS,
        [ollama.router],
        ollama.PREFIXES,
        other_paths=r"(/ollama)?/api/(tags|ps|show|pull|delete|create|copy|push)",
    ),
    Dialect(
        llama_completion.error_body,
        llama_cpp.HANDLERS,
        [llama_cpp.router],
        prefixes=[""],
        other_paths=r"/(props|models/(un)?load)",
        shared_paths=["/embeddings"],
    ),
    Dialect(error_body, openai.HANDLERS, [openai.router], other_paths=r".*"),
)


async def error_response(request: Request, failure: Exception) -> Response:
    """Record a failure, and write it in the dialect that was called."""
    if isinstance(failure, ClientDisconnect):
        return Response(status_code=Cancelled.status)
    error = as_ovswap_error(failure)
    record_of(request.scope).failed(error)
    headers = dict(getattr(failure, "headers", None) or {})
    if REQUEST_ID in request.scope:  # An unexpected failure is answered outside all middleware.
        headers |= id_headers(request.scope[REQUEST_ID])
    if error.retry_after:
        headers["Retry-After"] = str(error.retry_after)
    dialect = next(each for each in DIALECTS if each.claims(request.scope["path"]))
    if dialect is DIALECTS[-1] and "anthropic-version" in request.headers:  # Such as /v1/models.
        dialect = DIALECTS[0]
    return JSONResponse(dialect.error_body(error), error.status, headers)
