"""Copying over a loaded model's weights must never change its answers."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys

import msgspec
import numpy as np
import openvino.opset13 as ops
import pytest
from support import tensor_models
from support.faults import injected
from support.server import SLOW_WORKERS

from ovswap.protocol.base import JobFailed, Outcome, Progress
from ovswap.protocol.frames import FRAME_HEADER, decode_reports, frame_order
from ovswap.protocol.loading import Fatal, Load, Loaded, LoadShared, UnloadShared
from ovswap.protocol.parking import Spill, Spilled
from ovswap.protocol.tensors import OWN_MODEL, Infer
from ovswap.worker.weights.guard import WeightGuard

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Windows refuses such a write")

ON_A_NETWORK_VOLUME = """
from ovswap.system import host
host.has_writer = lambda file: None
"""


def overwrite(file):
    """As `cp` does: the same file, cut to nothing and then filled with other bytes."""
    size = file.stat().st_size
    with file.open("wb") as content:
        content.write(b"\x3c" * size)


@pytest.mark.parametrize(
    "engine", ["paged", "batched", pytest.param("stateful", marks=pytest.mark.long)]
)
def test_a_reply_goes_on_from_the_weights_that_it_began_with(serve, tiny_chat, home, engine):
    folder = shutil.copytree(tiny_chat, home / "model")
    # Speculation sizes its steps by their times, and a step's size changes the last digits.
    config = {"models": {"a": {"path": folder, "engine": engine, "speculation": False}}}
    server = serve(config=config, environment=injected(home, SLOW_WORKERS))

    def text(stream):
        return "".join(chunk.choices[0].delta.content or "" for chunk in stream)

    text(server.long_stream("a", 60))  # A cached prompt rounds differently from a new one.
    expected = text(server.long_stream("a", 60))
    pid = server.models()["a"]["pid"]
    (home / "slow tokens").touch()
    stream = server.long_stream("a", 60)
    os.kill(pid, signal.SIGSTOP)  # So that the reply cannot end before the write has begun.
    assert server.models()["a"]["running"] == 1
    with contextlib.suppress(BlockingIOError):
        os.close(os.open(folder / "openvino_model.bin", os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK))
    os.kill(pid, signal.SIGCONT)
    for file in folder.glob("*.bin"):
        overwrite(file)
    (home / "slow tokens").unlink()
    assert text(stream) == expected


class BareWorker:
    """A worker with no front, which would replace it on seeing its files change."""

    def __init__(self, home):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "ovswap.worker", home / "spill"],
            env={**os.environ, "OVSWAP_HOME": str(home), "PYTHONMALLOC": "malloc"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.numbers = itertools.count()
        self.receive()

    def receive(self):
        (length,) = FRAME_HEADER.unpack(self.process.stdout.read(FRAME_HEADER.size))
        (report,) = decode_reports(self.process.stdout.read(length))
        return self.receive() if isinstance(report, Progress) else report

    def ask(self, order):
        self.process.stdin.writelines(frame_order(order))
        self.process.stdin.flush()
        return self.receive()

    def look_up(self, model_id=OWN_MODEL):
        job = Infer(job=next(self.numbers), form="columns", buffers=[b"[7]"], model_id=model_id)
        report = self.ask(job)
        return getattr(report, "buffers", report)


@pytest.fixture
def worker(home):
    worker = BareWorker(home)
    with worker.process:
        yield worker
        worker.process.kill()


@pytest.fixture
def writers_unseen(home, monkeypatch):
    """A load refuses a file that a writer has open, except on a volume that cannot tell."""
    for name, value in injected(home, ON_A_NETWORK_VOLUME).items():
        monkeypatch.setenv(name, value)


def table(folder):
    """The order to load a model whose answers are read straight from its mapped weights."""
    x = ops.parameter([-1], np.int32, name="x")
    rows = ops.constant(np.arange(1 << 16, dtype=np.float32).reshape(-1, 2))
    tensor_models.save(folder, [x], {"y": ops.gather(rows, x, 0)})
    path = str(folder / "model.xml")
    return Load(path=path, task="tensors", engine="tensors", device="CPU", kv_tokens=0)


def test_an_idle_parked_worker_keeps_its_weights_and_holds_no_writer_up(worker, home):
    assert isinstance(worker.ask(table(home)), Loaded)
    expected = worker.look_up()
    assert b"14" in expected[0]
    os.utime(home / "model.bin")
    assert worker.look_up() == expected
    for serial in range(2):
        assert isinstance(worker.ask(Spill(serial=serial, disk_limit=1 << 30, park=True)), Spilled)
        overwrite(home / "model.bin")
        assert worker.look_up() == expected


@pytest.mark.usefixtures("writers_unseen")
def test_without_a_lease_a_write_ends_the_worker_with_its_cause(worker, home):
    order = table(home)
    with (home / "model.bin").open("r+b") as file:  # No lease is given while a writer has it open.
        assert isinstance(worker.ask(order), Loaded)
        assert b"14" in worker.look_up()[0]
        file.write(b"\x3c" * 4096)
    report = worker.look_up()
    assert isinstance(report, Fatal) and "weights were written to" in report.cause


def test_a_copy_that_fails_lets_the_writer_in_and_ends_the_worker(worker, home):
    assert isinstance(worker.ask(table(home)), Loaded)
    (home / "cache").touch()  # The copy's folder cannot be made.
    overwrite(home / "model.bin")
    assert isinstance(worker.look_up(), Fatal)


@pytest.mark.usefixtures("writers_unseen")
def test_a_write_to_one_tenants_weights_harms_no_other(worker, home):
    orders = [table(home / name) for name in ("leased", "unleased", "untouched")]
    worker.ask(msgspec.structs.replace(orders[0], path=""))
    with (home / "unleased/model.bin").open("r+b") as file:
        for model_id, order in enumerate(orders):
            worker.ask(LoadShared(job=next(worker.numbers), model_id=model_id, load=order))
        expected = worker.look_up(0)
        file.truncate(0)
    overwrite(home / "leased/model.bin")
    assert isinstance(worker.look_up(1), JobFailed)
    assert worker.look_up(0) == worker.look_up(2) == expected and b"14" in expected[0]
    assert worker.ask(UnloadShared(job=99, model_id=2)) == Outcome(job=99)
    os.close(
        os.open(home / "untouched/model.bin", os.O_WRONLY | os.O_NONBLOCK)
    )  # No lease is left.


def test_a_load_fails_if_its_weights_are_not_those_that_were_there_at_first(home):
    guard = WeightGuard(table(home))
    with guard.loading():
        pass
    with pytest.raises(RuntimeError, match="weights were written to"), guard.loading():
        os.replace(shutil.copy(home / "model.bin", home / "new"), home / "model.bin")
