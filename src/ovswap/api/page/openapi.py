"""The OpenAPI document. Routes read their own bodies, so FastAPI cannot see those by itself.

The tensor routes leave their data unparsed, so the classes here only describe their bodies.
"""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import Field, NonNegativeInt
from pydantic.json_schema import models_json_schema

from ovswap.api.admin.control import PullRequest, RecordingRequest
from ovswap.api.dialects import DIALECTS
from ovswap.api.kserve.tensor_bodies import ELEMENT_BYTES
from ovswap.api.kserve.v2 import GenerateRequest
from ovswap.api.llama_cpp.routes import ModelRequest
from ovswap.api.ollama.input import NamedModel
from ovswap.api.ollama.store import OllamaPullRequest
from ovswap.inference.requests.validation import Body

Schema = dict[str, Any]


class InputTensor(Body):
    name: str
    datatype: str = Field(json_schema_extra={"enum": [*ELEMENT_BYTES, "BYTES"]})
    shape: list[NonNegativeInt]
    data: list[Any] = Field([], description="Flat or nested. Without it, bytes follow the JSON.")
    parameters: dict[str, Any] = Field({}, examples=[{"binary_data_size": 8}])


class WantedOutput(Body):
    name: str
    parameters: dict[str, Any] = Field({}, examples=[{"binary_data": False}])


class InferenceRequest(Body):
    """With binary tensors, the header Inference-Header-Content-Length is this JSON's length."""

    inputs: list[InputTensor]
    outputs: list[WantedOutput] = []
    parameters: dict[str, Any] = {}
    id: str | None = None


class PredictRequest(Body):
    """Give either instances or inputs."""

    instances: list[Any] = Field([], examples=[[{"text": "The capital of France is"}]])
    inputs: Any = None
    parameters: dict[str, Any] = Field({}, examples=[{"max_new_tokens": 16}])


_JSON, _TEXT, _EVENTS = "application/json", "text/plain", "text/event-stream"
_LINES = "application/x-ndjson"
_FORMS = ("/v1/audio/transcriptions", "/v1/audio/translations", "/v1/images/edits")
_OTHER_BODIES: dict[str, type[Body]] = {
    "/v1/models/{name}:predict": PredictRequest,
    "/v2/models/{name}/infer": InferenceRequest,
    "/v2/models/{name}/generate": GenerateRequest,
    "/v2/models/{name}/generate_stream": GenerateRequest,
    "/api/pulls": PullRequest,
    "/api/activity/recording": RecordingRequest,
    "/api/pull": OllamaPullRequest,
    **dict.fromkeys(("/api/show", "/api/delete"), NamedModel),
    **dict.fromkeys(("/models/load", "/models/unload"), ModelRequest),
}

# Each JSON reply's main fields, as a sample from which their types are read.
_USAGE = {"prompt_tokens": 0, "total_tokens": 0}
_HEAD = {"id": "", "object": "", "created": 0, "model": "", "usage": _USAGE}
_CHOICE = {"index": 0, "finish_reason": ""}
_STATUS = {"id": "", "state": "", "memory_bytes": 0, "running": 0, "waiting": 0, "pinned": True}
_TENSOR = {"name": "", "datatype": "", "shape": [0]}
_REPLIES: dict[str, Any] = {
    "chat_completions": {**_HEAD, "choices": [{**_CHOICE, "message": {"role": ""}}]},
    "completions": {**_HEAD, "choices": [{**_CHOICE, "text": ""}]},
    "responses": {"id": "", "status": "", "output": [{"type": ""}]},
    "messages": {"id": "", "role": "", "content": [{"type": ""}], "stop_reason": ""},
    **{name: {"input_tokens": 0} for name in ("count_tokens", "input_tokens")},
    "apply_template": {"prompt": ""},
    "tokenize_text": {"tokens": []},
    "embeddings": {"data": [{"index": 0, "embedding": None}], "model": "", "usage": _USAGE},
    # An object or a list, by the form of the request.
    **dict.fromkeys(("rerank", "native_completion", "infill", "native_embeddings")),
    "native_tokenize": {"tokens": []},
    "detokenize": {"content": ""},
    "ollama_chat": {"model": "", "message": {"role": "", "content": ""}, "done": True},
    "ollama_generate": {"model": "", "response": "", "done": True},
    "ollama_embed": {"model": "", "embeddings": [[0.0]]},
    "ollama_embeddings": {"embedding": [0.0]},
    **{name: {"models": [{"name": "", "size": 0}]} for name in ("ollama_tags", "ollama_running")},
    "ollama_show": {"capabilities": [""], "model_info": {}},
    **{name: {"text": ""} for name in ("transcriptions", "translations")},
    **{name: {"created": 0, "data": [{}]} for name in ("generations", "edits")},
    "voices": {"voices": [""]},
    "list_models": {"data": [{"id": "", "state": ""}], "models": [""]},
    "infer": {"model_name": "", "model_version": "", "outputs": [_TENSOR]},
    "generate": {"model_name": "", "model_version": "", "text_output": ""},
    "model_metadata": {"name": "", "versions": [""], "inputs": [_TENSOR], "outputs": [_TENSOR]},
    "model_ready": {"name": "", "ready": True},
    "repository_index": [{"name": "", "version": "", "state": "", "reason": ""}],
    "model_states": {"models": [_STATUS], "pools": [{"name": "", "budget_bytes": 0}]},
    **dict.fromkeys(("load", "park", "pin", "unpin"), _STATUS),
    "timeline": {"events": [{"number": 0, "time": 0.0, "model": "", "change": "", "reason": ""}]},
    "activity": {
        "requests": [{"id": 0, "model": "", "route": "", "stage": "", "cancellable": True}],
        "prompts": True,
        "admin": True,
    },
    "log_lines": {"text": "", "last": 0},
    "pulls": {"pulls": [{"model": "", "state": "", "step": ""}]},
}
_MEDIA_TYPES = {
    **dict.fromkeys(("chat_completions", "completions", "responses", "messages"), (_JSON, _EVENTS)),
    **dict.fromkeys(("transcriptions", "translations"), (_JSON, _TEXT, _EVENTS)),
    **dict.fromkeys(("health", "wake_on_lan_health", "unload", "metrics"), (_TEXT,)),
    **dict.fromkeys(("logs", "follow_logs"), (_TEXT,)),
    **dict.fromkeys(("native_completion", "infill"), (_JSON, _EVENTS)),
    **dict.fromkeys(("ollama_chat", "ollama_generate", "ollama_pull"), (_JSON, _LINES)),
    "unload_all": (_JSON, _TEXT),
    "generate_stream": (_EVENTS,),
    "infer": (_JSON, "application/octet-stream"),
    "speech": ("audio/*",),
}
_FAILURE = {
    "description": "`error` has a `message`, or on KServe's, OVMS's and Ollama's routes is text.",
    "content": {_JSON: {"schema": {"type": "object", "required": ["error"]}}},
}


def describe(app: FastAPI) -> Schema:
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    bodies = dict(_OTHER_BODIES)
    for each in DIALECTS:
        bodies |= {each.prefixes[0] + path: route.shape for path, route in each.handlers.items()}
    references, schemas = _schemas(set(bodies.values()))
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            name = operation["summary"].lower().replace(" ", "_")
            if method in ("post", "delete") and path in bodies:
                kind = "multipart/form-data" if path in _FORMS else _JSON
                content = {kind: {"schema": references[bodies[path]]}}
                operation["requestBody"] = {"required": True, "content": content}
            elif name in ("voices", "properties"):
                model = {"name": "model", "in": "query", "required": True, "schema": _shape_of("")}
                operation["parameters"] = [model]
            replies = {
                kind: {"schema": _shape_of(_REPLIES.get(name, {}) if kind == _JSON else None)}
                for kind in _MEDIA_TYPES.get(name, (_JSON,))
            }
            success = {"description": "Done.", "content": replies}
            operation["responses"] = {min(operation["responses"]): success}
            operation["responses"] |= dict.fromkeys(("4XX", "5XX"), _FAILURE)
    key = {"type": "http", "scheme": "bearer", "description": "Needed only if the server has keys."}
    document["components"] = {"schemas": schemas, "securitySchemes": {"key": key}}
    return {**document, "security": [{}, {"key": []}]}


def _schemas(shapes: set[type[Body]]) -> tuple[dict[type, Schema], Schema]:
    ordered = sorted(shapes, key=lambda shape: shape.__name__)
    references, defined = models_json_schema(
        [(shape, "validation") for shape in ordered], ref_template="#/components/schemas/{model}"
    )
    return {shape: schema for (shape, _), schema in references.items()}, defined["$defs"]


def _shape_of(sample: Any) -> Schema:
    if isinstance(sample, dict):
        properties = {name: _shape_of(value) for name, value in sample.items()}
        return {"type": "object", "properties": properties, "required": list(sample)}
    if isinstance(sample, list):
        return {"type": "array", "items": _shape_of(sample[0] if sample else None)}
    kinds: dict[type, str] = {str: "string", int: "integer", float: "number", bool: "boolean"}
    return {} if sample is None else {"type": kinds[type(sample)]}
