"""Every build of the vector kernel against the reference, under AddressSanitizer."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.fuzzing import SCALE
from support.models import CACHE, building

pytestmark = [
    pytest.mark.starts_first,
    pytest.mark.skipif(
        (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("g++"),
        reason="needs x86-64 Linux and g++",
    ),
]

ROOT = Path(__file__).parents[3]
# Relative to the root, so that checkouts with the same sources share their builds.
HERE, NATIVE = Path(__file__).parent.relative_to(ROOT), Path("native")
WHEEL = Path(importlib.util.find_spec("openvino").origin).parent
CASES = 75 * SCALE
AVX512 = ["avx512f", "avx512bw", "avx512vl"]
VARIANTS = {
    "avx2": (256, []),
    "avx_vnni": (256, ["avx_vnni"]),
    "avx512": (512, AVX512),
    "avx512_vnni": (512, [*AVX512, "avx512_vnni"]),
}
COMPILER = ["g++", "-std=c++17", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", "-Wno-psabi"]
COMPILER += ["-fsanitize=address,undefined", "-fno-sanitize-recover", "-I", NATIVE]


def cpu_flags():
    return set(Path("/proc/cpuinfo").read_text().split())


@functools.cache
def sources_and_tools():
    files = [
        *(ROOT / NATIVE).rglob("*.[hc]*"),
        *(ROOT / HERE).rglob("*.h"),
        ROOT / HERE / "check.cpp",
    ]
    versions = subprocess.check_output([COMPILER[0], "--version"])
    versions += importlib.metadata.version("openvino").encode()
    return b"".join(file.read_bytes() for file in sorted(files)) + versions


def built(name, *arguments):
    """Kept between runs, under a key of its sources, flags and compiler."""
    command = [str(each) for each in (*COMPILER, *arguments)]
    key = hashlib.sha256(sources_and_tools() + repr(command).encode()).hexdigest()[:12]
    file = CACHE.absolute() / "kernels" / f"{key}-{name}"
    with building(file):
        if not file.exists():
            subprocess.run([*command, "-o", f"{file}.partial"], check=True, cwd=ROOT)
            os.rename(f"{file}.partial", file)
    return file


@functools.cache
def digest_of(variant, *, emulated):
    bits, features = VARIANTS[variant]
    flags = [
        "-mavx2",
        "-mfma",
        "-mf16c",
        f"-DVECTOR_BITS={bits}",
        f"-DVNNI={int('vnni' in variant)}",
    ]
    # The program that checks them is built once, so every build has one name.
    flags += ["-DKERNEL=avx2", f'-DKERNEL_NAME="{variant}"']
    flags += (
        ["-I", HERE / "emulation"] if emulated else [f"-m{f.replace('_', '')}" for f in features]
    )
    shared = [
        built(f"{file.stem}.o", "-O1", "-DKERNEL=avx2", "-isystem", WHEEL / "include", "-c", file)
        for file in (HERE / "check.cpp", NATIVE / "multiply.cpp", NATIVE / "reference.cpp")
    ]
    tbb = WHEEL / "libs/libtbb.so.12", f"-Wl,-rpath,{WHEEL}/libs"
    name = f"{variant}-emulated" if emulated else variant
    program = built(name, *flags, NATIVE / "vector/kernel.cpp", *shared, *tbb)
    result = subprocess.run([program, str(CASES)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return int(result.stdout, 16)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_follows_the_reference_and_equals_the_others(variant):
    if not cpu_flags() >= {"avx2", *VARIANTS[variant][1]}:
        pytest.skip("this CPU lacks its instructions, so it is only emulated")
    assert digest_of(variant, emulated=False) == digest_of("avx2", emulated=False) != 0


@pytest.mark.parametrize("variant", list(VARIANTS)[1:])
def test_an_emulated_variant_does_too(variant):
    if not Path("/usr/include/simde").exists():
        assert not os.environ.get("CI"), "SIMDe is not installed"
        pytest.skip("needs SIMDe's headers")
    assert digest_of(variant, emulated=True) == digest_of("avx2", emulated=False)


def test_the_fastest_variant_that_the_cpu_has_is_chosen():
    from ovswap.worker.mapped.library import load_kernels

    order = "avx512_vnni", "avx_vnni", "avx512", "avx2"
    assert load_kernels() == next(each for each in order if cpu_flags() >= {*VARIANTS[each][1]})
