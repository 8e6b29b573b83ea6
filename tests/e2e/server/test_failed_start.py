import os
import subprocess
import sys

from ovswap.bench.ports import free_port

WITH_A_FAULT = """
from ovswap.cli import main
from ovswap.runtime import core

async def fail():
    raise RuntimeError("an injected fault")

core.list_devices = fail
main()
"""


def test_a_server_that_cannot_get_ready_exits_with_the_cause(home):
    command = [sys.executable, "-c", WITH_A_FAULT, "serve", "--listen", f"127.0.0.1:{free_port()}"]
    environment = os.environ | {"OVSWAP_HOME": str(home)}
    ended = subprocess.run(
        command, env=environment, cwd=home, capture_output=True, text=True, timeout=60
    )
    assert ended.returncode == 1
    assert "an injected fault" in ended.stderr and "the server could not start" in ended.stderr
