"""Whatever a child process does, its end leaves no descendant and no descriptor behind."""

import asyncio
from unittest import mock

import psutil
import pytest
from support.server import eventually, is_gone, needs_signals

from ovswap.config.spec import Launch
from ovswap.runtime.processes import probes
from ovswap.runtime.processes.external_server import ExternalServer
from ovswap.runtime.processes.spawning import spawn

pytestmark = needs_signals

PARENT = """
import subprocess, sys
child = subprocess.Popen(["sleep", "600"], start_new_session={leaves_group})
print(child.pid, flush=True)
"""


@pytest.fixture(params=["asyncio", "uvloop"])
def run(request):
    with asyncio.Runner(loop_factory=pytest.importorskip(request.param).new_event_loop) as runner:
        yield lambda work: runner.run(asyncio.wait_for(work, 30))


@pytest.fixture
def parent(tmp_path, monkeypatch):
    def write(*, leaves_group):
        (tmp_path / "parent.py").write_text(PARENT.format(leaves_group=leaves_group))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        return "parent"

    return write


def test_what_a_probe_started_ends_with_it(run, parent):
    pid = int(run(probes.run_probe(parent(leaves_group=False), 10)))
    eventually(lambda: not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)), 10)


def test_a_survivor_keeps_no_pipe_open_even_with_orders_unread(run, parent, monkeypatch):
    monkeypatch.setattr("ovswap.runtime.processes.spawning._LAST_OUTPUT_SECONDS", 0.2)

    async def descriptors_gained():
        await probes.run_probe("platform", 10)  # The loop opens some of its own on first use.
        await asyncio.sleep(0.1)
        before = psutil.Process().num_fds()
        process = await spawn(parent(leaves_group=True))
        process.stdin.write(bytes(8 << 20))
        survivor = psutil.Process(int(await process.stdout.readline()))
        try:
            await asyncio.gather(process.stdout.read(), process.wait())
            await asyncio.sleep(0.1)
            return psutil.Process().num_fds() - before
        finally:
            survivor.kill()

    assert run(descriptors_gained()) == 0


def test_children_do_not_get_the_clients_key(run, tmp_path, monkeypatch):
    (tmp_path / "show.py").write_text("import os; print(*os.environ)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("OVSWAP_API_KEY", "secret")
    names = run(probes.run_probe("show", 10)).split()
    assert b"PYTHONPATH" in names and b"OVSWAP_API_KEY" not in names


@pytest.mark.parametrize(("seconds", "is_quoted"), [(0, True), (1, False)])
def test_a_commands_last_words_are_passed_on_only_if_it_was_never_ready(run, seconds, is_quoted):
    observer = mock.Mock()

    async def live():
        launch = Launch(arguments=("sh", "-c", f"echo last words; sleep {seconds}"), shown="sh")
        await ExternalServer(0, "model", launch, 1, observer).ended()

    run(live())
    assert observer.loaded.called != is_quoted
    assert ("last words" in observer.exited.call_args.args[1]) == is_quoted
