"""Convert Hugging Face weights to OpenVINO IR, in a subprocess."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

from ovswap.config.spec import Conversion, WeightFormat
from ovswap.errors import StoreError
from ovswap.store.files import read_json
from ovswap.system import children, host

# Without a ratio, optimum-intel picks per-model recipes that download calibration data.
_INT4 = ("--ratio", "1.0", "--group-size", "128", "--group-size-fallback", "adjust")


def require_converter(name: str) -> None:
    if importlib.util.find_spec("optimum") is None:
        raise StoreError(
            f"{name} is not OpenVINO IR, and converting it needs the 'convert' extra: run "
            "pip install '.[convert]' in ovswap's folder, or choose a ready-made OpenVINO/ model"
        )


def convert(source: Path, target: Path, conversion: Conversion) -> WeightFormat:
    weight_format = conversion.weight_format or "int8"
    arguments = ["--model", str(source), "--task", "text-generation-with-past"]
    arguments += ["--weight-format", weight_format, *(_INT4 if weight_format == "int4" else ())]
    if conversion.trust_remote_code:
        arguments.append("--trust-remote-code")
    shutil.rmtree(target, ignore_errors=True)
    scratch = target.with_name("scratch")  # Holds unquantised copies; /tmp may be memory.
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    with subprocess.Popen(
        children.command("ovswap.tools.convert", *arguments, str(target)),
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        env=children.environment() | dict.fromkeys(("TMPDIR", "TEMP"), str(scratch)),
        **host.DETACHED,
    ) as converter:
        host.adopt(converter.pid)
        try:
            status = converter.wait()
        finally:
            converter.kill()
    if status:
        wants_code = "auto_map" in read_json(source / "config.json")
        hint = "; it comes with its own code, which runs only with --trust-remote-code"
        hint = hint if wants_code and not conversion.trust_remote_code else ""
        raise StoreError(f"the converter {host.describe_exit(status)}{hint}")
    return weight_format
