"""Reach a running server."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ovswap.chat.printable import printable
from ovswap.config.api_keys import read_key_file
from ovswap.config.names import parse_address
from ovswap.errors import OvswapError

if TYPE_CHECKING:
    import httpx

ServerOption = Annotated[
    str, typer.Option(envvar="OVSWAP_LISTEN", metavar="HOST:PORT", help="Or a URL.")
]
KeyOption = Annotated[Path | None, typer.Option(help="Or set OVSWAP_API_KEY.")]


class NoServer(OvswapError):
    pass


@contextlib.contextmanager
def connected(server: str, key_file: Path | None) -> Iterator["httpx.Client"]:
    import httpx

    url = server
    if "://" not in server:
        host, port = parse_address(server)
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    key = read_key_file(key_file)[0] if key_file else os.environ.get("OVSWAP_API_KEY", "").strip()
    headers = {b"Content-Type": b"application/json"}
    headers |= {b"Authorization": f"Bearer {key}".encode()} if key else {}
    timeout = httpx.Timeout(None, connect=5)
    try:
        with httpx.Client(
            base_url=url, headers=headers, timeout=timeout, trust_env="://" in server
        ) as client:
            yield client
    except (httpx.HTTPError, httpx.InvalidURL, json.JSONDecodeError) as error:
        raise NoServer(f"no ovswap answers at {url} ({error}); run: ovswap serve") from None


def checked(reply: "httpx.Response") -> "httpx.Response":
    """The reply itself, or else the server's error as an OvswapError."""
    if reply.status_code == 401:
        raise OvswapError("the server needs a key; set OVSWAP_API_KEY or give --api-key-file")
    if reply.is_error:
        error = json.loads(reply.read()).get("error")
        raise OvswapError(
            printable(str(error.get("message") if isinstance(error, dict) else error))
        )
    return reply
