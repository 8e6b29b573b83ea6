"""Convert Hugging Face weights or a GGUF file to OpenVINO IR, in a subprocess."""

import importlib.util
import json
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ovswap.config.spec import ModelSpec, WeightFormat
from ovswap.errors import StoreError
from ovswap.protocol.base import CLASSIFIER_TASKS, Task
from ovswap.store.converter_process import run_converter
from ovswap.store.embedder_export import additions_for, check_modules
from ovswap.store.environments import Environment
from ovswap.store.files import read_json, read_optional_text
from ovswap.store.gguf_files import parts_of
from ovswap.store.progress import print_status
from ovswap.store.quantized import check_quantization
from ovswap.store.sentence_files import SENTENCE_FILES
from ovswap.store.stated_tasks import check_stated_task
from ovswap.store.tasks import classifies_images, detect_task, has_vision
from ovswap.system import children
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
    "ForCTC": "automatic-speech-recognition",
}
_WITHOUT_ATTENTION = ("mamba", "mamba2", "falcon_mamba")
_DESCRIPTIONS = (*SENTENCE_FILES, "preprocessor_config.json")


@dataclass(frozen=True)
class ExportPlan:
    task: Task
    weight_format: WeightFormat
    arguments: list[str]
    """optimum-cli's, but for the two folders."""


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


def plan_export(source: Path, spec: ModelSpec) -> ExportPlan:
    """Reads no weights. Refuses a model whose describing files show that it cannot be served."""
    conversion = spec.conversion
    if spec.task:
        check_stated_task(source, spec.task, spec.source or "")
    task = spec.task or detect_task(source, spec.source or "")
    check_quantization(source)
    config = read_json(source / "config.json")
    if task == "text" and config.get("model_type") in _WITHOUT_ATTENTION:
        raise StoreError(
            f"{spec.name} is a Mamba model with no attention layers, which none of the engines "
            "can run; hybrids such as LFM2 and Granite 4 work"
        )
    architectures = str(config.get("architectures"))
    heads = (export for head, export in _TENSOR_EXPORTS.items() if head in architectures)
    if not (export_task := _EXPORT_TASKS.get(task) or next(heads, None)):
        raise StoreError(
            f"{spec.name} cannot be converted for the {task} task; export it to ONNX or OpenVINO "
            "yourself, and serve that"
        )
    check_modules(source, task, spec)
    if task == "text" and has_vision(source):
        export_task = "image-text-to-text"
    if task == "classification" and classifies_images(source):
        export_task = "image-classification"
        if not (source / "preprocessor_config.json").exists():
            raise StoreError(
                f"{spec.name} has no preprocessor_config.json to say how its images are prepared; "
                "--task tensors serves it to clients that prepare them"
            )
    if task == "rerank" and "ForCausalLM" in architectures:
        export_task = "text-generation"
    weight_format = conversion.weight_format or default_weight_format(task, spec.device)
    arguments = ["--task", export_task]
    arguments += ["--library", "diffusers" if task == "images" else "transformers"]
    arguments += ["--weight-format", *_WEIGHT_OPTIONS.get(weight_format, [weight_format])]
    if task == "speech":
        arguments += ["--model-kwargs", json.dumps({"vocoder": conversion.vocoder})]
    if conversion.trust_remote_code:
        arguments.append("--trust-remote-code")
    return ExportPlan(task, weight_format, arguments)


def check_exporter(outline: Path, plan: ExportPlan, converter: Environment) -> Environment:
    """Ask optimum-intel whether it exports such a model, and give the environment for that."""
    target = outline.with_name("unused")
    return _export_with_needs(converter, outline, target, [*plan.arguments, "--check"])


def convert(source: Path, target: Path, spec: ModelSpec, converter: Environment) -> ExportPlan:
    """Export Hugging Face weights with optimum-intel."""
    refuse_unfinished([*source.rglob("*.safetensors"), *source.rglob("*pytorch_model*.bin")])
    plan = plan_export(source, spec)
    converter, overrides, layer_files = additions_for(source, plan.task, spec, converter)
    _export_with_needs(converter, source, target, [*plan.arguments, *overrides])
    for name in (*layer_files, *_DESCRIPTIONS):  # The export leaves these behind.
        if (source / name).is_file() and not (target / name).exists():
            (target / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, target / name)
    return plan


def default_weight_format(task: Task, device: str | None) -> WeightFormat:
    if task == "text" and (device or "").strip().upper().startswith("NPU"):
        return "int4-cw"  # The NPU's compiler wants symmetric, channel-wise weights.
    if task in CLASSIFIER_TASKS:
        return "fp32"  # Rounding a convolutional net to fp16 can move a score by 0.02.
    return "int8" if task in ("text", "images") else "fp16"


def _export_with_needs(
    converter: Environment, source: Path, target: Path, arguments: list[str]
) -> Environment:
    if needed := _export(converter, source, target, arguments):
        print_status(f"optimum-intel exports this architecture only with {needed}")
        converter = converter.with_packages([needed], lambda _: "about 60 MiB")
        if _export(converter, source, target, arguments):
            raise StoreError(f"{needed} was installed, but another release hides it (PYTHONPATH?)")
    return converter


def _export(converter: Environment, source: Path, target: Path, arguments: list[str]) -> str | None:
    """Run optimum-intel's export, or give the release of transformers that it needs for that."""
    shutil.rmtree(target, ignore_errors=True)
    (needs := target.with_name("needs.txt")).unlink(missing_ok=True)
    model_type = str(read_json(source / "config.json").get("model_type"))
    arguments = [str(needs), model_type, "--model", str(source), *arguments, str(target)]
    _run_on(
        source,
        lambda cause: converter.command("ovswap.programs.convert", cause, *arguments),
        target.parent,
    )
    return read_optional_text(needs)


def convert_gguf(file: Path, target: Path) -> None:
    """Convert a GGUF file to IR, which needs nothing beyond the base install."""
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    parts = [str(file.with_name(name)) for name in parts_of(file.name)]
    refuse_unfinished(map(Path, parts))
    _run_on(
        file,
        lambda cause: children.command("ovswap.programs.gguf", str(target), cause, *parts),
        target.parent,
    )


def _run_on(source: Path, command: Callable[[str], list[str]], work_folder: Path) -> None:
    try:
        run_converter(command, work_folder)
    except StoreError as error:
        raise StoreError(f"{source} cannot be converted: {error}") from None
