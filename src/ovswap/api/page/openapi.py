"""The OpenAPI document: FastAPI's, with the bodies and replies of each route's `RouteDoc`."""

from collections.abc import Iterable
from typing import Any

from fastapi import APIRouter, FastAPI
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic.json_schema import models_json_schema

from ovswap.api.http.route_docs import JSON, RouteDoc
from ovswap.inference.requests.validation import Body

Schema = dict[str, Any]

_FAILURE = {
    "description": "`error` has a `message`, or on KServe's, OVMS's and Ollama's routes is text.",
    "content": {JSON: {"schema": {"type": "object", "required": ["error"]}}},
}


def describe(app: FastAPI, routers: Iterable[tuple[str, APIRouter]]) -> Schema:
    """`routers` are the app's, each with the prefix under which the document shows it."""
    document = get_openapi(title=app.title, version=app.version, routes=app.routes)
    docs = {
        (prefix + route.path_format, method.lower()): getattr(
            route.endpoint, "route_doc", RouteDoc()
        )
        for prefix, router in routers
        for route in router.routes
        if isinstance(route, APIRoute) and route.include_in_schema
        for method in route.methods or ()
    }
    references, schemas = _schemas({doc.body for doc in docs.values() if doc.body})
    for (path, method), doc in docs.items():
        operation = document["paths"][path][method]
        if doc.body and method == "get":
            model = {"name": "model", "in": "query", "required": True, "schema": _shape_of("")}
            operation["parameters"] = [model]
        elif doc.body:
            content = {doc.body_type: {"schema": references[doc.body]}}
            operation["requestBody"] = {"required": True, "content": content}
        replies = {
            kind: {"schema": _shape_of(doc.reply if kind == JSON else None)}
            for kind in doc.media_types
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
