"""Convert Hugging Face weights or a GGUF file to OpenVINO IR, in a subprocess."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from ovswap.config.spec import ModelSpec, WeightFormat
from ovswap.errors import StoreError
from ovswap.protocol.base import Task
from ovswap.store.environments import Environment
from ovswap.store.files import read_json, read_optional_text
from ovswap.store.gguf_files import parts_of
from ovswap.store.progress import print_status
from ovswap.store.sentence_files import SENTENCE_FILES, later_layers
from ovswap.store.tasks import classifies_images, detect_task, has_vision
from ovswap.system import children, host
from ovswap.system.writers import refuse_unfinished

CONVERTER = ("diffusers", "einops", "optimum-intel>=2.2,<3")
"""The `convert` extra."""
TORCH = ("torch==2.13.0", "torchvision==0.28.0")
"""The tested releases, for an install that has no torch."""

# Without a ratio, optimum-intel picks per-model recipes that download calibration data.
_INT4 = ("int4", "--ratio", "1.0")
_WEIGHT_OPTIONS = {
    "int4": (*_INT4, "--group-size", "128", "--group-size-fallback", "adjust"),
    "int4-cw": (*_INT4, "--group-size", "-1", "--sym"),
}
_EXPORT_TASKS: dict[Task, str] = {
    "text": "text-generation-with-past",
    "embeddings": "feature-extraction",
    "rerank": "text-classification",
    "classification": "text-classification",
    "entities": "token-classification",
    "transcription": "automatic-speech-recognition-with-past",
    "speech": "text-to-audio-with-past",
    "images": "text-to-image",
}
_TENSOR_EXPORTS = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForImageClassification": "image-classification",
    "ForMaskedLM": "fill-mask",
}
_WITHOUT_ATTENTION = ("mamba", "mamba2", "falcon_mamba")
_PROGRESS_SECONDS = 5
_PERCENT_DONE = re.compile(r"^\d+% done$", re.MULTILINE)
_LAST_LINES, _LAST_CHARACTERS = 5, 800
_DESCRIPTIONS = (*SENTENCE_FILES, "preprocessor_config.json")


def converter_environment() -> Environment:
    """The running environment if it has the `convert` extra, or else one that adds it."""
    running = Environment.running()
    if importlib.util.find_spec("optimum") and importlib.util.find_spec("optimum.intel"):
        return running
    if importlib.util.find_spec("torch"):
        return running.with_packages(CONVERTER, lambda _: "about 400 MiB")
    return running.with_packages((*CONVERTER, *TORCH), _size_with_torch)


def _size_with_torch(environment: Environment) -> str:
    """The install's size. pip takes torch's `+cpu` build if it can; Linux's plain one has CUDA."""
    release = TORCH[0].partition("==")[2]
    releases = environment.releases_of("torch") if sys.platform == "linux" else []
    if release in releases and f"{release}+cpu" not in releases:
        return (
            "about 6 GiB, because pip finds only torch's CUDA build. To install about 1 GiB "
            "instead, stop now and add PyTorch's index of CPU builds to PIP_EXTRA_INDEX_URL"
        )
    return "about 1 GiB"


def convert(source: Path, target: Path, spec: ModelSpec, converter: Environment) -> WeightFormat:
    """Export Hugging Face weights with optimum-intel, and give the weight format that was used."""
    refuse_unfinished([*source.rglob("*.safetensors"), *source.rglob("*pytorch_model*.bin")])
    conversion = spec.conversion
    task = spec.task or detect_task(source, spec.source or "")
    config = read_json(source / "config.json")
    if task == "text" and config.get("model_type") in _WITHOUT_ATTENTION:
        raise StoreError(
            f"{spec.name} is a Mamba model with no attention layers, which none of the engines "
            "can run; hybrids such as LFM2 and Granite 4 work"
        )
    architectures = str(config.get("architectures"))
    heads = (export for head, export in _TENSOR_EXPORTS.items() if head in architectures)
    if not (export_task := _EXPORT_TASKS.get(task) or next(heads, None)):
        raise StoreError(f"{spec.name} cannot be converted for the {task} task")
    if task in ("embeddings", "rerank") and (layers := later_layers(source)):
        raise StoreError(
            f"{spec.name} has a {' and '.join(layers).lower()} layer after its transformer, which "
            "would be lost"
        )
    if task == "text" and has_vision(source):
        export_task = "image-text-to-text"
    if task == "classification" and classifies_images(source):
        export_task = "image-classification"
    if task == "rerank" and "ForCausalLM" in architectures:
        export_task = "text-generation"
    weight_format = conversion.weight_format or default_weight_format(task, spec.device)
    arguments = ["--model", str(source), "--task", export_task]
    arguments += ["--library", "diffusers" if task == "images" else "transformers"]
    arguments += ["--weight-format", *_WEIGHT_OPTIONS.get(weight_format, [weight_format])]
    if task == "speech":
        arguments += ["--model-kwargs", json.dumps({"vocoder": conversion.vocoder})]
    if conversion.trust_remote_code:
        arguments.append("--trust-remote-code")
    if needed := _export(converter, source, target, arguments):
        print_status(f"optimum-intel exports this architecture only with {needed}")
        converter = converter.with_packages([needed], lambda _: "about 60 MiB")
        if _export(converter, source, target, arguments):
            raise StoreError(f"{needed} was installed, but another release hides it (PYTHONPATH?)")
    for name in _DESCRIPTIONS:  # The export leaves these behind.
        if (source / name).is_file() and not (target / name).exists():
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, target / name)
    return weight_format


def default_weight_format(task: Task, device: str | None) -> WeightFormat:
    if task == "text" and (device or "").strip().upper().startswith("NPU"):
        return "int4-cw"  # The NPU's compiler wants symmetric, channel-wise weights.
    return "int8" if task in ("text", "images") else "fp16"


def _export(converter: Environment, source: Path, target: Path, arguments: list[str]) -> str | None:
    """Run optimum-intel's export, or give the release of transformers that it needs for that."""
    shutil.rmtree(target, ignore_errors=True)
    scratch = target.with_name("scratch")  # Holds unquantised copies; /tmp may be memory.
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    config, needs = read_json(source / "config.json"), scratch / "needs.txt"
    model_type = str(config.get("model_type"))
    arguments = [model_type, str(needs), *arguments, str(target)]
    if failure := _run(converter.command("ovswap.programs.convert", *arguments), scratch):
        lacks_trust = "auto_map" in config and "--trust-remote-code" not in arguments
        hint = "; it comes with its own code, which runs only with --trust-remote-code"
        raise StoreError(f"{failure}{hint if lacks_trust else ''}")
    return read_optional_text(needs)


def convert_gguf(file: Path, target: Path) -> None:
    """Convert a GGUF file to IR, which needs nothing beyond the base install."""
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    refusal = target / "refusal.txt"
    parts = [str(file.with_name(name)) for name in parts_of(file.name)]
    refuse_unfinished(map(Path, parts))
    command = children.command("ovswap.programs.gguf", str(target), str(refusal), *parts)
    if failure := _run(command, target.parent):
        raise StoreError(f"{file} cannot be converted: {read_optional_text(refusal) or failure}")


def _run(command: list[str], scratch: Path) -> str | None:
    """Run a converter, showing the time taken instead of its output. Gives why, if it failed."""
    log, began = scratch / "converter.log", time.monotonic()
    with (
        log.open("wb") as output,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=children.environment() | dict.fromkeys(("TMPDIR", "TEMP"), str(scratch)),
            **host.DETACHED,
        ) as process,
        host.process_group(process.pid),
    ):
        try:
            while process.poll() is None:
                try:
                    process.wait(_PROGRESS_SECONDS)
                except subprocess.TimeoutExpired:
                    seconds = time.monotonic() - began
                    shares = _PERCENT_DONE.findall(log.read_text("utf-8", errors="replace"))
                    done = f", {shares[-1]}" if shares else ""
                    print_status(f"  still converting, after {seconds:.0f} s{done}")
        finally:
            process.kill()
    if not process.returncode:
        return None
    lines = _PERCENT_DONE.sub("", log.read_text("utf-8", errors="replace")).strip().splitlines()
    last = " ".join(" ".join(lines[-_LAST_LINES:]).split())[-_LAST_CHARACTERS:]
    return f"the converter {host.describe_exit(process.returncode)}: {last or 'no output'}"
