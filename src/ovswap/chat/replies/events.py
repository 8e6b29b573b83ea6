"""What a reply is made of."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str


@dataclass(frozen=True)
class Arguments:
    """More of the JSON for the call that started last."""

    text: str


Event = Text | Reasoning | CallStart | Arguments
