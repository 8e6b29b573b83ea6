"""Choose a port for a server that has yet to start, and that will bind it seconds later."""

import collections
import secrets
import socket

from ovswap.errors import OvswapError

_PORTS = range(20_000, 32_000)
"""Below those that Linux and Windows hand out themselves, which any new socket could be given."""
_ATTEMPTS = 100
_CLAIMS_KEPT = 64

_claims = collections.deque[socket.socket]()


def free_port(count: int = 1) -> int:
    """The first of `count` in a row. Other callers, in any process, are not given them soon."""
    for _ in range(_ATTEMPTS):
        first = secrets.choice(_PORTS)
        if all(map(_claim, range(first, first + count))):
            return first
    raise OvswapError(f"found no free port from {_PORTS.start} to {_PORTS.stop}")


def _claim(port: int) -> bool:
    """Holding the UDP port of the same number tells other callers, and leaves TCP's free."""
    address, claim = ("127.0.0.1", port), socket.socket(type=socket.SOCK_DGRAM)
    try:
        claim.bind(address)
        socket.create_server(address).close()
    except OSError:
        claim.close()
        return False
    _claims.append(claim)
    if len(_claims) > _CLAIMS_KEPT:
        _claims.popleft().close()
    return True
