"""What a classifier's `config.json` says of its outputs."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec

_PLACEHOLDER = re.compile(r"LABEL_\d+")


class _Stated(msgspec.Struct):
    id2label: dict[int, str | int | float | bool] | None = None
    num_labels: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] | None = None


def labels_in(config: Mapping[str, Any]) -> tuple[str, ...]:
    """One for each output, with transformers' defaults. Raises ValueError if they are unusable."""
    stated = msgspec.convert(config, _Stated, strict=False)
    if not (names := stated.id2label):
        return tuple(f"LABEL_{number}" for number in range(stated.num_labels or 2))
    if missing := [number for number in range(len(names)) if number not in names]:
        raise ValueError(f"id2label has no label for output {missing[0]}")
    return tuple(str(names[number]) for number in range(len(names)))


def names_its_classes(config: Mapping[str, Any]) -> bool:
    """Whether its outputs mean something other than relevance, which takes one or two unnamed."""
    try:
        labels = labels_in(config)
    except ValueError:
        return False
    return len(labels) > 2 or (len(labels) == 2 and not all(map(_PLACEHOLDER.fullmatch, labels)))


def activation_in(config: Mapping[str, Any]) -> Literal["softmax", "sigmoid", "none"]:
    """What turns its logits into scores."""
    problem = config.get("problem_type")
    if problem == "regression":
        return "none"
    is_each_alone = problem == "multi_label_classification" or len(labels_in(config)) == 1
    return "sigmoid" if is_each_alone else "softmax"
