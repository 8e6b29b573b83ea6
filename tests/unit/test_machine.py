import subprocess
import sys

import pytest

from ovswap.config.spec import ModelSpec, Policy
from ovswap.errors import ModelUnavailable
from ovswap.protocol import Load
from ovswap.runtime.blueprint import Planner, load_fingerprint
from ovswap.runtime.machine import Device, Machine
from ovswap.store.inspection import inspect_model
from ovswap.store.measurements import Measurement, Measurements
from ovswap.system import cgroup

LAPTOP = Machine(
    (
        Device("CPU", "Intel Core"),
        Device("GPU.0", "Intel Graphics"),
        Device("GPU.1", "Intel Arc", own_memory=10 << 30),
        Device("NPU", "Intel AI Boost"),
    )
)


@pytest.fixture
def plan(small, tmp_path):
    def plan(room=8 << 30, **spec):
        planner = Planner(LAPTOP, Policy(), Measurements(tmp_path / "measured.json"))
        rooms = LAPTOP.budgets(room)
        return planner.plan(ModelSpec(name="a", **spec), inspect_model(small), (), rooms, 0)

    return plan


def test_the_default_device_is_the_best_gpu_with_a_pool_of_its_own(plan):
    blueprint = plan()
    assert (blueprint.load.device, blueprint.profile.pool) == ("GPU.1", "GPU.1")
    assert blueprint.profile.parked_bytes is None
    assert plan(device="gpu").profile.pool == "host"


def test_an_npu_gets_the_sequential_pipeline_and_its_fixed_context(plan):
    blueprint = plan(device="NPU", properties={"MAX_PROMPT_LEN": 2048})
    assert blueprint.load.engine == "sequential"
    assert (blueprint.longest_prompt, blueprint.context_length) == (2048, 2176)


def test_the_batched_engine_gets_no_compile_cache_on_a_cpu(plan):
    assert plan(device="CPU", properties={"CACHE_DIR": "d"}).load.properties == {}
    assert plan(device="GPU", properties={"CACHE_DIR": "d"}).load.properties == {"CACHE_DIR": "d"}


def test_the_kv_cache_shrinks_before_a_model_is_refused(plan):
    assert plan(device="CPU").context_length == 8192
    assert 256 <= plan(360 << 20, device="CPU").context_length < 8192
    with pytest.raises(ModelUnavailable, match=r"needs \d+ MiB.* 200 MiB"):
        plan(200 << 20, device="CPU")


def test_a_measurement_replaces_the_estimate_after_a_restart(plan, tmp_path):
    before = plan(device="CPU")
    measurements = Measurements(tmp_path / "measured.json")
    measurements.remember(before.fingerprint, Measurement(2 << 30, 7))
    measurements.save()
    after = plan(device="CPU").profile
    assert before.profile.resident_bytes < 1 << 30 < 2 << 30 < after.resident_bytes
    assert after.load_seconds == 7


@pytest.mark.parametrize(
    ("listing", "folder", "limit_file", "counters"),
    [
        ("0::/pod/app", "pod", "memory.max", "anon 300\nshmem 100\nfile 500"),
        ("4:memory:/pod/app\n0::/", "memory/pod", "memory.limit_in_bytes", "total_rss 400"),
    ],
)
def test_a_limit_on_an_enclosing_cgroup_is_found(tmp_path, listing, folder, limit_file, counters):
    (tmp_path / "listing").write_text(listing)
    (tmp_path / folder / "app").mkdir(parents=True)
    (tmp_path / folder / "app" / limit_file).write_text("max")
    (tmp_path / folder / limit_file).write_text("1000")
    (tmp_path / folder / "memory.stat").write_text(counters)
    groups = cgroup.own_groups(tmp_path, tmp_path / "listing")
    assert cgroup.limit_and_headroom(groups) == (1000, 600)


@pytest.mark.parametrize(
    ("listing", "files", "cores"),
    [
        ("0::/pod/app", {"pod/cpu.max": "150000 100000", "pod/app/cpu.max": "max 100000"}, 1.5),
        ("0::/pod", {"pod/cpu.max": "max 100000"}, None),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}, None),
    ],
)
def test_a_cpu_quota_is_found(tmp_path, listing, files, cores):
    for name, content in {"listing": listing, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert cgroup.cpu_quota(tmp_path, tmp_path / "listing") == cores


def test_the_key_that_conversations_are_stored_under_never_changes():
    load = Load(
        path="m", engine="stateful", device="CPU", kv_tokens=0, properties={"b": 1, "a": 0.5}
    )
    assert load_fingerprint(load, None, (("a.bin", 1, 2),)) == "68c5bc1ee6c44ace4468088d104b0ab4"


HOARDING = """
import os, threading
from ovswap.system import host
host.stop_hoarding_memory()
before, everyone = host.private_bytes(os.getpid()), threading.Barrier(4)
def read_files():
    everyone.wait()
    for _ in range(3):
        content = b"x" * (8 << 20)
        del content
    everyone.wait()
threads = [threading.Thread(target=read_files) for _ in range(4)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
print(host.private_bytes(os.getpid()) - before >> 20)
"""


def test_threads_do_not_keep_the_large_blocks_that_they_have_freed():
    assert int(subprocess.check_output([sys.executable, "-c", HOARDING])) < 4
