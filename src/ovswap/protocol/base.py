"""What all messages have in common. A job is an order that outcomes answer."""

from typing import Literal

import msgspec

Property = str | int | float | bool
Task = Literal[
    "text",
    "embeddings",
    "rerank",
    "classification",
    "entities",
    "transcription",
    "speech",
    "images",
    "tensors",
]
CLASSIFIER_TASKS: tuple[Task, ...] = ("classification", "entities")
ENCODER_TASKS: tuple[Task, ...] = ("embeddings", "rerank", *CLASSIFIER_TASKS)
"""Their model takes one forward pass for each input."""
TENSOR_TASKS: tuple[Task, ...] = ("tensors", *CLASSIFIER_TASKS)
"""Their model is one file, of any format that OpenVINO reads, and takes raw tensors."""


class Message(msgspec.Struct, tag=True, frozen=True, kw_only=True):
    pass


class Job(Message, frozen=True, kw_only=True):
    job: int = -1
    """The number that its outcomes carry."""


class Cancel(Message, frozen=True, kw_only=True):
    job: int


class Progress(Message, frozen=True, kw_only=True):
    """Work went on but gave no output."""


class Outcome(Message, frozen=True, kw_only=True):
    job: int

    @property
    def is_last(self) -> bool:
        return True


class JobFailed(Outcome, frozen=True, kw_only=True):
    cause: str
    caller_at_fault: bool = False
    may_quote_request: bool = False
