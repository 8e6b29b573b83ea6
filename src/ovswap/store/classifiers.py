"""What a classifier's files say of its inputs and its labels."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from ovswap.errors import ModelUnavailable
from ovswap.model_files.labels import activation_in
from ovswap.model_files.tokenizer_files import tokenizer_file, tokenizer_folder
from ovswap.protocol.base import CLASSIFIER_TASKS, Task
from ovswap.protocol.classification import Activation
from ovswap.store.files import read_json
from ovswap.store.tasks import classifies_images, detect_task, labels_of

_PROCESSOR_FILE = "preprocessor_config.json"


@dataclass(frozen=True, kw_only=True)
class ClassifierFacts:
    labels: tuple[str, ...]
    activation: Activation
    takes_images: bool
    pad_id: int | None
    """None if its texts cannot be padded into a batch."""


def detect_classifier(folder: Path) -> Task | None:
    """None for any other model, and for a classifier whose files leave it only raw tensors."""
    with contextlib.suppress(ModelUnavailable):
        task = detect_task(folder)
        if task in CLASSIFIER_TASKS and input_file(folder).exists() and labels_of(folder):
            return task
    return None


def input_file(folder: Path) -> Path:
    """The file that says how a text or an image becomes the model's input."""
    processor, tokenizer = folder / _PROCESSOR_FILE, tokenizer_file(tokenizer_folder(folder))
    has_only_processor = processor.exists() and not tokenizer.exists()
    return processor if classifies_images(folder) or has_only_processor else tokenizer


def read_classifier_facts(folder: Path, task: Task) -> ClassifierFacts:
    config, labels = read_json(folder / "config.json"), labels_of(folder)
    if takes_images := input_file(folder).name == _PROCESSOR_FILE:
        if task == "entities":
            raise ModelUnavailable(f"{folder} reads images, which have no entities")
        read_json(folder / _PROCESSOR_FILE)  # Raises if it is damaged.
    pad_id = config.get("pad_token_id")
    # BART finds each text's end by counting end tokens, which a pair has more of.
    can_pad = isinstance(pad_id, int) and pad_id >= 0 and not config.get("is_encoder_decoder")
    return ClassifierFacts(
        labels=labels,
        activation="softmax" if task == "entities" else activation_in(config),
        takes_images=takes_images,
        pad_id=pad_id if can_pad else None,
    )
