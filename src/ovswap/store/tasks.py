"""Tell what a model does from its files, before or after conversion."""

from pathlib import Path, PureWindowsPath
from typing import get_args

from ovswap.errors import ModelUnavailable
from ovswap.model_files.labels import labels_in, names_its_classes
from ovswap.model_files.tokenizer_files import tokenizer_file
from ovswap.protocol.base import TENSOR_TASKS, Task
from ovswap.store.files import read_json
from ovswap.store.model_kinds import architecture_in, is_encoder_decoder, medium_of, unserved_kind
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
    """Raises ModelUnavailable, saying what the model is, if no task serves it."""
    record = read_record(folder)
    if recorded := next((task for task in _TASKS if task == record.get("task")), None):
        return recorded
    if (folder / "model_index.json").exists():
        return "images"
    if not (folder / "config.json").exists():
        raise ModelUnavailable(f"{folder} has no config.json, model file or version folder")
    if (folder / "openvino_language_model.xml").exists():
        return "text"
    config = read_json(folder / "config.json")
    architecture, takes_text = architecture_in(config), medium_of(config) == "text"
    if takes_text and has_vision(folder):
        return "text"
    is_cross_encoder = read_json(folder / SETTINGS_FILE).get("model_type") == "CrossEncoder"
    if is_cross_encoder and not names_its_classes(config):
        return "rerank"
    if takes_text and (folder / POOLING_FILE).exists():
        return "embeddings"
    if (folder / "voices").is_dir():
        return "speech"
    named = task_in_name(name or _model_name(str(record.get("source") or folder)))
    if named and architecture == "Qwen3ForCausalLM":  # Only a name tells its three kinds apart.
        return named
    scores_texts = takes_text and architecture.endswith("ForSequenceClassification")
    if scores_texts and (named == "rerank" or len(labels_of(folder)) == 1):
        return "rerank"
    task = task_of_head(architecture)
    if task in ("transcription", "speech") or (task and classifies_images(folder)):
        return task
    if task and takes_text and (scores_texts or not is_encoder_decoder(config)):
        return task
    description, nearest = unserved_kind(config)
    known_as = f" ({architecture})" if architecture else ""
    raise ModelUnavailable(f"{folder} is {description}{known_as}, which no task serves; {nearest}")


def task_of_head(architecture: str) -> Task | None:
    """By the class's name alone, whatever the model takes."""
    return next((task for end, task in _BY_ENDING.items() if architecture.endswith(end)), None)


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


def is_described(folder: Path) -> bool:
    """Whether it has transformers' or diffusers' description of a model."""
    return any((folder / name).exists() for name in ("config.json", "model_index.json"))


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
    return architecture_in(read_json(folder / "config.json"))


def _model_name(location: str) -> str:
    """The last part of a hub id or a path, short of a version's number or a cached snapshot."""
    path = PureWindowsPath(location)  # It takes either system's separator.
    if path.parent.name == "snapshots":
        return path.parent.parent.name
    return path.parent.name if path.name.isdecimal() else path.name
