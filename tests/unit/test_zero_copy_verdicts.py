"""Judging a trial without a copy, bounding its tries, and the blob's padding and mapping."""

import asyncio
import io
import sys

import numpy as np
import pytest

from ovswap.protocol.zero_copy import PROOF_FILE, ZeroCopyStatus, ZeroCopyTrial
from ovswap.runtime import zero_copy_trials
from ovswap.worker.cache_files.mapping import ReadOnlyMapping
from ovswap.worker.text.zero_copy import plugin
from ovswap.worker.text.zero_copy.verdict import Steps, judge

LOGITS = np.random.default_rng(0).normal(0, 3, (5, 1000))
NOISE = np.random.default_rng(1).normal(0, 1, LOGITS.shape)
LAST_ROW = np.arange(5)[:, None] == 4


def problem(logits=LOGITS, seconds=(1, 1, 1)):
    return judge(Steps(list(LOGITS), [1, 1, 1]), Steps(list(logits), list(seconds))).problem


def test_rounding_and_a_stray_slow_step_are_allowed():
    assert problem(LOGITS + 0.02 * NOISE, [0.9, 1.01, 50]) is None


@pytest.mark.parametrize("error", [0.2 * NOISE, np.nan, np.inf])
def test_one_wrong_step_is_refused_however_quick(error):
    assert "logits" in problem(LOGITS + np.where(LAST_ROW, error, 0), [0.1] * 3)


def test_steps_that_are_a_little_slower_are_refused():
    assert "slower" in problem(seconds=[0.1, 1.03, 1.03])


@pytest.mark.parametrize(("size", "padded"), [(1, 4096), (4096, 4096), (4224, 8192)])
def test_a_blob_is_padded_at_its_end_to_whole_pages(size, padded):
    file = io.BytesIO(b"x" * size)
    plugin.pad_to_page(file)
    assert file.getvalue() == (b"x" * size).ljust(padded, b"\0")


def test_a_mapping_shows_the_file_from_a_page_boundary_and_lets_go_of_it(tmp_path):
    (file := tmp_path / "model.blob").write_bytes(content := bytes(range(256)) * 17)
    mapping = ReadOnlyMapping(file)
    assert bytes(mapping.tensor.data) == content and mapping.tensor.data.ctypes.data % 4096 == 0
    mapping.close()
    file.unlink()  # Windows refuses while it is mapped.


@pytest.mark.parametrize(
    ("device", "version", "kind", "is_supported"),
    [
        ("GPU", "20.4.4", "INTEGRATED", True),
        ("GPU.1", "30.0.0", "INTEGRATED", True),
        ("GPU", "12.71.4", "INTEGRATED", False),
        ("GPU", "20.1.0", "DISCRETE", False),
        ("HETERO:GPU,CPU", "20.4.4", "INTEGRATED", False),
    ],
)
def test_only_integrated_gpus_from_xe2_on_qualify(monkeypatch, device, version, kind, is_supported):
    class Core:
        def get_property(self, _, name):
            return {
                "DEVICE_ARCHITECTURE": f"GPU: vendor=0x8086 arch=v{version}",
                "DEVICE_TYPE": f"Type.{kind}",
                "OPTIMIZATION_CAPABILITIES": ["GPU_USM_MEMORY"],
            }[name]

    monkeypatch.setattr(plugin, "core", Core)
    assert plugin.supports_zero_copy(device) == is_supported


class StandInTrials(zero_copy_trials.ZeroCopyTrials):
    """An idle server's trials of one blob, whose processes run `program` instead."""

    def __init__(self, folder, monkeypatch, program, *, has_memory=True):
        super().__init__(lambda: True, asyncio.Event())
        (blob := folder / "model.blob").touch()
        self.status = ZeroCopyStatus(
            due_trial=ZeroCopyTrial(blob=str(blob), device="GPU", properties={})
        )
        self.started = []

        async def spawn(_):
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], asyncio.subprocess.PIPE)
            command = sys.executable, "-c", program
            self.started.append(await asyncio.create_subprocess_exec(*command, **pipes))
            return self.started[-1]

        monkeypatch.setattr(zero_copy_trials, "spawn", spawn)
        monkeypatch.setattr(zero_copy_trials, "has_spare_memory", lambda _: has_memory)
        monkeypatch.setattr(zero_copy_trials, "_QUIET_SECONDS", 0)
        self.note_load("model", self.status)


def test_no_trial_starts_without_spare_memory(tmp_path, monkeypatch):
    trials = StandInTrials(tmp_path, monkeypatch, "", has_memory=False)
    asyncio.run(trials.run_next())
    assert not trials.started


def test_trials_that_come_to_no_verdict_are_given_up(tmp_path, monkeypatch):
    trials = StandInTrials(tmp_path, monkeypatch, "raise SystemExit(1)")

    async def scenario():
        for _ in range(5):
            await trials.run_next()
        trials.note_load("model", trials.status)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(trials.run_next(), 0.2)

    asyncio.run(scenario())
    assert len(trials.started) == 5


def test_a_trial_that_hangs_is_killed_and_its_refusal_stays(tmp_path, monkeypatch):
    (proof := tmp_path / PROOF_FILE).touch()
    trials = StandInTrials(tmp_path, monkeypatch, "import time; time.sleep(600)")
    monkeypatch.setattr(zero_copy_trials, "_HANG_SECONDS", 0.01)
    asyncio.run(trials.run_next())
    assert trials.started[0].returncode and proof.exists()
