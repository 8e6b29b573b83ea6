"""Check a task that a user states against what the model's files say."""

from pathlib import Path
from typing import Any

from ovswap.errors import ModelUnavailable
from ovswap.protocol.base import Task
from ovswap.store.files import read_json
from ovswap.store.model_kinds import architecture_in, is_encoder_decoder, medium_of, unserved_kind
from ovswap.store.sentence_files import POOLING_FILE
from ovswap.store.tasks import detect_task, is_described, task_of_head


def check_stated_task(folder: Path, task: Task, name: str = "") -> None:
    """Raises ModelUnavailable if the files rule the task out. Any model can take tensors."""
    if task == "tensors" or not is_described(folder):
        return
    config = read_json(folder / "config.json")
    try:
        detected = detect_task(folder, name)
    except ModelUnavailable:
        description, nearest = unserved_kind(config)
    else:
        if detected == task:
            return
        description, nearest = f"a model for the {detected} task", "leave the task out"
    if not _could_serve(folder, config, task):
        known_as = f" ({architecture})" if (architecture := architecture_in(config)) else ""
        raise ModelUnavailable(
            f"{folder} is {description}{known_as}, so it cannot serve the {task} task; {nearest}"
        )


def _could_serve(folder: Path, config: dict[str, Any], task: Task) -> bool:
    if task == "images" or (folder / "model_index.json").exists():
        return False
    architecture, medium = architecture_in(config), medium_of(config)
    head, has_two_halves = task_of_head(architecture), is_encoder_decoder(config)
    if task in ("transcription", "speech"):
        return medium == "audio" and has_two_halves if architecture else medium != "images"
    if medium != "text":
        is_unnamed = medium == "images" and not (architecture or "pretrained_cfg" in config)
        return task == "classification" and is_unnamed
    if architecture.endswith("ForSequenceClassification") and task in ("rerank", "classification"):
        return True
    if has_two_halves:
        return False
    if task == "embeddings" or task == head or (task, head) == ("rerank", "text"):
        return True
    # Some configs name only the base model, or a class of their own, whatever head was trained.
    is_base = head == "embeddings" and architecture.endswith("Model")
    hides_head = is_base or not (head or architecture.endswith("ForQuestionAnswering"))
    if task == "text":
        return hides_head and "type_vocab_size" not in config  # Only BERT's kind has token types.
    return hides_head and not (folder / POOLING_FILE).exists()
