import socket
import subprocess
import sys

import pytest

from ovswap.bench import ports
from ovswap.errors import OvswapError

ONLY_THIS_PORT = """
import sys
from ovswap.bench import ports
ports._PORTS = range(int(sys.argv[1]), int(sys.argv[1]) + 1)
ports.free_port()
"""


def test_a_chosen_port_can_be_bound_but_is_given_to_no_other_process():
    first = ports.free_port(2)
    for port in first, first + 1:
        command = [sys.executable, "-c", ONLY_THIS_PORT, str(port)]
        assert (
            "found no free port" in subprocess.run(command, capture_output=True, text=True).stderr
        )
        socket.create_server(("127.0.0.1", port)).close()


def test_a_port_that_is_listened_on_is_not_chosen(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        monkeypatch.setattr(ports, "_PORTS", range(port, port + 1))
        with pytest.raises(OvswapError, match="found no free port"):
            ports.free_port()
