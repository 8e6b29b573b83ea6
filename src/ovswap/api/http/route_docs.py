"""What a route tells the OpenAPI document. Routes read their own bodies, so FastAPI cannot."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ovswap.inference.requests.validation import Body

JSON, TEXT, FORM = "application/json", "text/plain", "multipart/form-data"
EVENTS, LINES, BYTES = "text/event-stream", "application/x-ndjson", "application/octet-stream"

E = TypeVar("E", bound=Callable[..., Any])


@dataclass(frozen=True)
class RouteDoc:
    """Use one as a decorator on an endpoint. Without one, a route gives some JSON object."""

    reply: Any = field(default_factory=dict)
    """A sample of the JSON reply's main fields, from which their types are read. None is any."""
    media_types: Sequence[str] = (JSON,)
    body: type[Body] | None = None
    body_type: str = JSON

    def __call__(self, endpoint: E) -> E:
        vars(endpoint)["route_doc"] = self
        return endpoint
