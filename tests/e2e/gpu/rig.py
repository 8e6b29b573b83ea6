"""A simulated GPU: Intel's OpenCL runtime for CPUs, which layer.c presents as an Intel GPU.

OpenVINO's real GPU plugin runs on it. `python -m e2e.gpu.rig COMMAND...` runs any command there.
"""

import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from support.models import CACHE
from support.precision import EXACT
from support.server import Server

RUNTIME_VERSION = "2026.2.1"
LAYER_SOURCE = Path(__file__).with_name("layer.c")
COMPILER = os.environ.get("CC", "cc")

EXACT_CPU = {"device": "CPU", "properties": EXACT}
"""The config of a model that gives the reference answers."""


def problem():
    """Why the simulated GPU cannot run here, if it cannot."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the simulated GPU needs x86-64 Linux"
    return None if shutil.which(COMPILER) else "the simulated GPU needs a C compiler"


@functools.cache
def environment():
    """The variables under which OpenVINO finds the GPU. The first call installs about 1 GB."""
    folder = CACHE / "gpu-rig"
    (folder / "no-vendors").mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        libraries, layer = _installed_runtime(folder), _compiled_layer(folder)
    library_path = filter(None, [str(libraries), os.environ.get("LD_LIBRARY_PATH")])
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(library_path),
        # The runtime needs a newer TBB than OpenVINO's, and a process has room for only one.
        "LD_PRELOAD": str(libraries / "libtbb.so.12"),
        "OCL_ICD_FILENAMES": str(libraries / "libintelocl.so"),
        "OCL_ICD_VENDORS": str(folder / "no-vendors"),  # The layer would disguise a real GPU too.
        "OPENCL_LAYERS": str(layer),
        "CL_CONFIG_CPU_SUB_GROUP_CONSTRUCTION": "-1",  # Sub-groups span all dimensions, as a GPU's.
    }


def _installed_runtime(folder):
    prefix = folder / f"runtime-{RUNTIME_VERSION}"
    if not (prefix / "done").exists():
        shutil.rmtree(prefix, ignore_errors=True)
        names = "intel-opencl-rt", "intel-cmplr-lib-rt"
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-script-location"]
        # The libraries are the wheels' data files, which --target would drop.
        pip += ["--ignore-installed", "--prefix", prefix]
        subprocess.run([*pip, *(f"{name}=={RUNTIME_VERSION}" for name in names)], check=True)
        (prefix / "done").touch()
    return next(prefix.rglob("libintelocl.so")).parent


def _compiled_layer(folder):
    layer = folder / f"layer-{hashlib.sha256(LAYER_SOURCE.read_bytes()).hexdigest()[:16]}.so"
    if not layer.exists():
        draft = layer.with_suffix(".draft")
        options = ["-O2", "-Wall", "-Wextra", "-shared", "-fPIC"]
        subprocess.run([COMPILER, *options, "-o", draft, LAYER_SOURCE], check=True)
        draft.rename(layer)
    return layer


class Program(NamedTuple):
    origin: str
    """`source` or `binary`."""
    kernel_cache_capacity: str


class GpuServer(Server):
    def __init__(self, home, config, *, discrete=False, driver="1.0"):
        self.home = home
        settings = {
            "GPU_RIG_DISCRETE": int(discrete),
            "GPU_RIG_DRIVER": driver,
            "GPU_RIG_LOG": home / "programs-{port}.log",
        }
        super().__init__(home, config=config, environment=environment() | settings)

    def programs(self, model):
        """The OpenCL programs that the model's present worker has made."""
        lines = map(str.split, (self.home / f"programs-{self.port}.log").read_text().splitlines())
        worker = self.models()[model]["pid"]
        return [Program(*rest) for pid, *rest in lines if int(pid) == worker]

    def hit_compile_cache(self, model):
        """Even after a hit, the plugin compiles some kernels for the shapes that it meets."""
        return self.programs(model)[0].origin == "binary"


if __name__ == "__main__":
    if len(sys.argv) < 2 or problem():
        sys.exit(problem() or __doc__)
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())
