"""Convert Hugging Face weights to OpenVINO IR, in a subprocess."""

import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

from ovswap.config.spec import ModelSpec, WeightFormat
from ovswap.errors import StoreError
from ovswap.protocol import Task
from ovswap.store.files import read_json, read_optional_text
from ovswap.store.tasks import detect_task, has_vision
from ovswap.system import children, host

# Without a ratio, optimum-intel picks per-model recipes that download calibration data.
_INT4 = ("--ratio", "1.0", "--group-size", "128", "--group-size-fallback", "adjust")
_EXPORT_TASKS: dict[Task, str] = {
    "text": "text-generation-with-past",
    "embeddings": "feature-extraction",
    "rerank": "text-classification",
    "transcription": "automatic-speech-recognition-with-past",
    "speech": "text-to-audio-with-past",
    "images": "text-to-image",
}
_DESCRIPTIONS = ("1_Pooling/config.json", "sentence_bert_config.json", "preprocessor_config.json")


def require_converter(name: str) -> None:
    if importlib.util.find_spec("optimum") is None:
        raise StoreError(
            f"{name} is not OpenVINO IR, and converting it needs the 'convert' extra: run "
            "pip install '.[convert]' in ovswap's folder, or choose a ready-made OpenVINO/ model"
        )


def convert(source: Path, target: Path, spec: ModelSpec) -> WeightFormat:
    conversion = spec.conversion
    task = spec.task or detect_task(source, spec.source or "")
    if task not in _EXPORT_TASKS:
        raise StoreError(f"{spec.name} cannot be converted for the {task} task")
    modules = read_optional_text(source / "modules.json") or ""
    if task == "embeddings" and ".Dense" in modules:
        raise StoreError(f"{spec.name} has a dense layer after its pooling, which would be lost")
    export_task = (
        "image-text-to-text" if task == "text" and has_vision(source) else _EXPORT_TASKS[task]
    )
    if task == "rerank" and "ForCausalLM" in str(
        read_json(source / "config.json").get("architectures")
    ):
        export_task = "text-generation"
    weight_format = conversion.weight_format or ("int8" if task in ("text", "images") else "fp16")
    arguments = ["--model", str(source), "--task", export_task]
    arguments += ["--library", "diffusers" if task == "images" else "transformers"]
    arguments += ["--weight-format", weight_format, *(_INT4 if weight_format == "int4" else ())]
    if task == "speech":
        arguments += ["--model-kwargs", json.dumps({"vocoder": conversion.vocoder})]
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
    for name in _DESCRIPTIONS:  # The export leaves these behind.
        if (source / name).is_file() and not (target / name).exists():
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, target / name)
    return weight_format
