"""Tell what a model does from its files, before or after conversion."""

from pathlib import Path, PureWindowsPath
from typing import get_args

from ovswap.errors import ModelUnavailable
from ovswap.model_files.labels import labels_in, names_its_classes
from ovswap.model_files.tokenizer_files import tokenizer_file
from ovswap.protocol.base import TENSOR_TASKS, Task
from ovswap.store.files import read_json
from ovswap.store.records import read_record
from ovswap.store.sentence_files import POOLING_FILE, SETTINGS_FILE

_BY_ENDING: dict[str, Task] = {
    "WhisperForConditionalGeneration": "transcription",
    "ForTextToSpeech": "speech",
    "ForSequenceClassification": "classification",
    "ForImageClassification": "classification",
    "ForImageClassificationWithTeacher": "classification",
    "ForTokenClassification": "entities",
    "ForCausalLM": "text",
    "LMHeadModel": "text",
    "ChatGLMModel": "text",
    "ForConditionalGeneration": "text",
    "ForMaskedLM": "embeddings",
    "Model": "embeddings",
}
_TASKS: tuple[Task, ...] = get_args(Task)


def detect_task(folder: Path, name: str = "") -> Task:
    record = read_record(folder)
    if recorded := next((task for task in _TASKS if task == record.get("task")), None):
        return recorded
    if (folder / "model_index.json").exists():
        return "images"
    if not (folder / "config.json").exists():
        raise ModelUnavailable(f"{folder} has no config.json, model file or version folder")
    if has_vision(folder) and not classifies_images(folder):
        return "text"
    config = read_json(folder / "config.json")
    is_cross_encoder = read_json(folder / SETTINGS_FILE).get("model_type") == "CrossEncoder"
    if is_cross_encoder and not names_its_classes(config):
        return "rerank"
    if (folder / POOLING_FILE).exists():
        return "embeddings"
    if (folder / "voices").is_dir():
        return "speech"
    architecture = architecture_of(folder)
    named = task_in_name(name or _model_name(str(record.get("source") or folder)))
    if named and architecture == "Qwen3ForCausalLM":  # Only a name tells its three kinds apart.
        return named
    scores_texts = architecture.endswith("ForSequenceClassification")
    if scores_texts and (named == "rerank" or len(labels_of(folder)) == 1):
        return "rerank"
    task = next((task for end, task in _BY_ENDING.items() if architecture.endswith(end)), None)
    if task is None or (task == "text" and config.get("is_encoder_decoder")):
        raise ModelUnavailable(f"{folder} holds a {architecture or 'model'}, which no task serves")
    return task


def task_in_name(name: str) -> Task | None:
    if "rerank" in name.lower():
        return "rerank"
    return "embeddings" if "embed" in name.lower() else None


def is_tensor_model(folder: Path, file: Path) -> bool:
    """Whether no pipeline can run this model file, so that it takes tensors."""
    if not file.name.startswith("openvino_") or not (folder / "config.json").exists():
        return not (folder / "model_index.json").exists()
    read_json(folder / "config.json")  # Raises for a damaged file, which the `except` would hide.
    try:
        task = detect_task(folder)
    except ModelUnavailable:
        return file.name == "openvino_model.xml"
    is_retrieval = task in ("embeddings", "rerank")
    return task in TENSOR_TASKS or (is_retrieval and not tokenizer_file(folder).exists())


def has_vision(folder: Path) -> bool:
    if any(folder.glob("openvino*model.xml")):
        return (folder / "openvino_language_model.xml").exists()
    return "vision_config" in read_json(folder / "config.json")


def classifies_images(folder: Path) -> bool:
    return "ForImageClassification" in architecture_of(folder)


def labels_of(folder: Path) -> tuple[str, ...]:
    try:
        return labels_in(read_json(folder / "config.json"))
    except ValueError as error:
        raise ModelUnavailable(f"{folder / 'config.json'} has unusable labels: {error}") from None


def architecture_of(folder: Path) -> str:
    architectures = read_json(folder / "config.json").get("architectures")
    return str(architectures[0]) if isinstance(architectures, list) and architectures else ""


def _model_name(location: str) -> str:
    """The last part of a hub id or a path, short of a version's number or a cached snapshot."""
    path = PureWindowsPath(location)  # It takes either system's separator.
    if path.parent.name == "snapshots":
        return path.parent.parent.name
    return path.parent.name if path.name.isdecimal() else path.name
