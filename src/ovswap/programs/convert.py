"""python -m ovswap.programs.convert MODEL_TYPE NEEDS ARGUMENTS: optimum-cli's OpenVINO export.

If the model type's exporter does not accept the installed transformers, nothing is exported, and
a requirement that it does accept is written to the file NEEDS.
"""

import os
import sys
import warnings
from pathlib import Path

from ovswap.programs.torch_imports import hide_broken_torchvision
from ovswap.system import host


def transformers_needed(model_type: str) -> str | None:
    """None if the installed release will do, or if the model type has no exporter."""
    import optimum.exporters.openvino.model_configs  # noqa: F401  Registers the exporters.
    import transformers
    from optimum.exporters.tasks import TasksManager
    from packaging.version import Version

    try:
        tasks = TasksManager.get_supported_tasks_for_model_type(
            model_type, exporter="openvino", library_name="transformers"
        )
    except KeyError:
        return None
    exporter = next(iter(tasks.values())).func
    oldest = Version(str(getattr(exporter, "MIN_TRANSFORMERS_VERSION", None) or 0))
    newest = getattr(exporter, "MAX_TRANSFORMERS_VERSION", None)
    installed = Version(transformers.__version__)
    if newest and installed > Version(str(newest)):
        return f"transformers<={newest}"
    if installed < oldest:
        # The nearest series, since later ones may be newer than optimum-intel itself.
        nearest = f"transformers~={oldest.major}.{oldest.minor}.{oldest.micro}"
        return f"{nearest},<={newest}" if newest else nearest
    return None


def main() -> None:
    host.die_with_parent()
    warnings.simplefilter("ignore")  # Tracing warns about every branch that it meets.
    if not sys.stderr.isatty():  # A log would keep every redrawing of a progress bar.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    model_type, needs = sys.argv[1:3]
    sys.argv[1:3] = ["export", "openvino"]
    try:
        hide_broken_torchvision()
        if requirement := transformers_needed(model_type):
            Path(needs).write_text(requirement, encoding="utf-8")
            return
        from optimum.commands.optimum_cli import main as optimum_cli

        optimum_cli()
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
