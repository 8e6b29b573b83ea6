import asyncio
import json

import pytest
from starlette.requests import Request

from ovswap.api.dialects import error_response
from ovswap.errors import UnknownModel

OPENAI = {
    "message": "no",
    "type": "invalid_request_error",
    "param": None,
    "code": "model_not_found",
}
ANTHROPIC = {"type": "not_found_error", "message": "no"}


@pytest.mark.parametrize(
    ("path", "error"),
    [
        ("/v1/chat/completions", OPENAI),
        ("/no/such\nroute", OPENAI),
        ("/v1/messages", ANTHROPIC),
        ("/v3/messages/count_tokens", ANTHROPIC),
        ("/v3/chat/completions", "no"),
        ("/v2/rerank", "no"),
        ("/ollama/api/chat", "no"),
        ("/completion", {"code": 404, "message": "no", "type": "not_found_error"}),
        ("/completions", OPENAI),
        ("/embeddings", OPENAI),
        ("/api/embeddings", "no"),
        ("/v1/config/reload", "no"),
        ("/v1/models/a:predict", "no"),
    ],
)
def test_an_error_has_the_shape_of_the_dialect_that_was_called(path, error):
    request = Request({"type": "http", "path": path, "headers": []})
    reply = asyncio.run(error_response(request, UnknownModel("no")))
    assert (reply.status_code, json.loads(reply.body)["error"]) == (404, error)


def test_anthropics_clients_get_their_own_shape_on_the_routes_that_they_share():
    scope = {"type": "http", "path": "/v1/models/a", "headers": [(b"anthropic-version", b"1")]}
    reply = asyncio.run(error_response(Request(scope), UnknownModel("no")))
    assert json.loads(reply.body)["error"] == ANTHROPIC
