"""python -m ovswap.tools.convert ARGUMENTS: optimum-cli's OpenVINO export, with plain errors."""

import os
import sys
import warnings

from ovswap.system import host
from ovswap.tools.torch_imports import hide_broken_torchvision


def main() -> None:
    host.die_with_parent()
    warnings.simplefilter("ignore")  # Tracing warns about every branch that it meets.
    if not sys.stderr.isatty():  # A log would keep every redrawing of a progress bar.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    sys.argv[1:1] = ["export", "openvino"]
    try:
        hide_broken_torchvision()
        from optimum.commands.optimum_cli import main as optimum_cli

        optimum_cli()
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")


main()
