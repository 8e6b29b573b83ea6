from dataclasses import dataclass

from starlette.requests import Request

from ovswap.runtime.catalog import Model
from ovswap.runtime.core import Runtime

OWNER = "ovswap.owner"
"""A key in the ASGI scope: a digest of the API key that was used."""


@dataclass(frozen=True)
class Call:
    """A request, and the model that it names."""

    request: Request
    runtime: Runtime
    model: Model
    model_name: str
    """As the client wrote it, which may be an alias."""


def runtime_of(request: Request) -> Runtime:
    runtime: Runtime = request.app.state.runtime
    return runtime
