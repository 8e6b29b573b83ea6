"""Keep this server's keys and rights out of the requests that it passes on."""

import hmac
import re
import secrets
from collections.abc import Iterable
from urllib.parse import unquote

from ovswap.api.http.callers import credentials_in
from ovswap.config.spec import Launch, Policy
from ovswap.system.children import inherited_environment

RawHeaders = list[tuple[bytes, bytes]]

_PSEUDONYM_KEY = secrets.token_bytes(32)
_SEPARATORS = re.compile(r"""[\s,;=&"']+""")
_SHORTEST_INSIDE_A_WORD = 8
"""A shorter key could be part of an ordinary word, so it counts only where it stands alone."""


def keys_to_withhold(policy: Policy, launch: Launch | None) -> list[str]:
    """All but those that the command was started with, since its server will ask for them."""
    keys = [*policy.api_keys, *policy.admin_keys]
    if not (launch and keys):
        return keys
    environment = inherited_environment() | dict(launch.environment)
    given = " ".join([*launch.arguments, *environment.values()])
    words = set(_SEPARATORS.split(given))
    return [key for key in keys if key not in words and key not in launch.arguments]


def forwarded_for(owner: str) -> RawHeaders:
    """Tells the other server that this is not its own machine's request, and which client's it
    is, by a name that gives away neither a key nor an address."""
    pseudonym = hmac.digest(_PSEUDONYM_KEY, owner.encode(), "sha256").hex()[:16]
    return [(b"forwarded", f"for=_{pseudonym}".encode())] if owner else []


def headers_without(keys: list[str], headers: RawHeaders) -> RawHeaders:
    kept = []
    for name, value in headers:
        if name == b"cookie":
            if value := b";".join(_without(keys, value.split(b";"))).strip():
                kept.append((name, value))
        elif not (_holds(value, keys) or _holds(credentials_in(value.decode("latin-1")), keys)):
            kept.append((name, value))
    return kept


def query_without(keys: list[str], query: bytes) -> bytes:
    return b"&".join(_without(keys, query.split(b"&")))


def _without(keys: list[str], pairs: Iterable[bytes]) -> list[bytes]:
    return [pair for pair in pairs if not _holds(pair, keys)]


def _holds(content: bytes, keys: list[str]) -> bool:
    text = content.decode(errors="replace")
    return any(
        key in form
        if len(key) >= _SHORTEST_INSIDE_A_WORD
        else key == form or key in _SEPARATORS.split(form)
        for form in {text, unquote(text)}
        for key in keys
    )
