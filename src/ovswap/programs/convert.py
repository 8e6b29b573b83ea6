"""python -m ovswap.programs.convert CAUSE NEEDS MODEL_TYPE ARGUMENTS: optimum-cli's export.

If the model type's exporter does not accept the installed transformers, nothing is exported, and
a requirement that it does accept is written to the file NEEDS. The cause of a failure is written
to the file CAUSE. With --check, it stops after the checks that need no weights.
"""

import argparse
import contextlib
import json
import os
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

from ovswap.programs.torch_imports import hide_broken_torchvision
from ovswap.system import host

_HEAD_NAMES = ("classif", "score")
_CHOOSES_ITS_OWN_TASK = "qwen3_omni_moe"


class Refusal(Exception):
    """Its message is for the user as it is."""


def transformers_needed(model_type: str) -> str | None:
    """None if the installed release will do, or if the model type has no exporter."""
    import transformers
    from packaging.version import Version

    if not (tasks := exporters_of(model_type)):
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


def exporters_of(model_type: str) -> dict[str, Any]:
    """By task. Empty if optimum-intel does not export the model type."""
    import optimum.exporters.openvino.model_configs  # noqa: F401  Registers the exporters.
    from optimum.exporters.tasks import TasksManager

    # Some releases of transformers saved Qwen's vision models under their text decoders' types.
    for name in model_type, model_type.removesuffix("_text"):
        with contextlib.suppress(KeyError):
            return dict(
                TasksManager.get_supported_tasks_for_model_type(
                    name, exporter="openvino", library_name="transformers"
                )
            )
    return {}


def check_exportable(folder: Path, model_type: str, task: str, *, is_trusted: bool) -> None:
    import transformers

    tasks, stated = exporters_of(model_type), json.loads((folder / "config.json").read_bytes())
    is_built_in = model_type in transformers.CONFIG_MAPPING
    if tasks and "auto_map" in stated and not (is_built_in or is_trusted):
        raise Refusal("it comes with its own code, which runs only with --trust-remote-code")
    if task not in tasks and model_type != _CHOOSES_ITS_OWN_TASK:
        raise Refusal(
            f"optimum-intel has no exporter for the model type {model_type}"
            f"{f' and the task {task}' if tasks else ''}; look for a GGUF, ONNX or OpenVINO copy"
        )
    if is_trusted:  # Its code may import a package that is missing.
        transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)


def check_head(folder: Path) -> None:
    """transformers gives random weights to a head that the files lack, and only warns."""
    from safetensors import safe_open

    architectures = json.loads((folder / "config.json").read_bytes()).get("architectures")
    if "Classification" in str(architectures):
        return
    names: list[str] = []
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "np") as weights:
            names += weights.keys()
    if names and not any(head in name for name in names for head in _HEAD_NAMES):
        raise Refusal("its weights have no trained head for this task, so it would guess at random")


def export(needs: Path, model_type: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--task")
    parser.add_argument("--library")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--trust-remote-code", action="store_true")
    options, _ = parser.parse_known_args(arguments)
    hide_broken_torchvision()
    if requirement := transformers_needed(model_type):
        needs.write_text(requirement, encoding="utf-8")
        return
    if options.library == "transformers":
        is_trusted = options.trust_remote_code
        check_exportable(options.model, model_type, options.task, is_trusted=is_trusted)
    if options.check:
        return
    # A model's own code may call its head anything.
    if options.task.endswith("-classification") and not options.trust_remote_code:
        check_head(options.model)
    from optimum.commands.optimum_cli import main as optimum_cli

    sys.argv[1:] = ["export", "openvino", *arguments]
    optimum_cli()


def main() -> None:
    host.die_with_parent()
    warnings.simplefilter("ignore")  # Tracing warns about every branch that it meets.
    if not sys.stderr.isatty():  # A log would keep every redrawing of a progress bar.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    cause_file, needs, model_type, *arguments = sys.argv[1:]
    try:
        export(Path(needs), model_type, arguments)
    except Exception as error:
        is_plain = isinstance(error, Refusal)
        cause = str(error) if is_plain else f"{type(error).__name__}: {error}"
        Path(cause_file).write_text(cause, encoding="utf-8", errors="replace")
        sys.exit(1 if is_plain else traceback.format_exc())


if __name__ == "__main__":
    main()
