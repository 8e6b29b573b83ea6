"""Options and output that several commands share."""

from collections.abc import Iterable, Sequence
from enum import StrEnum
from typing import Annotated, cast

import typer

from ovswap.config.quantities import parse_size
from ovswap.config.spec import Conversion, WeightFormat


class Weights(StrEnum):
    int4 = "int4"
    int8 = "int8"
    fp16 = "fp16"


WeightsOption = Annotated[
    Weights | None, typer.Option(help="For models that need converting. [default: int8]")
]
TrustOption = Annotated[
    bool, typer.Option("--trust-remote-code", help="Let a conversion run the model's own code.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def conversion(weights: Weights | None, trust_remote_code: bool) -> Conversion:
    weight_format = cast(WeightFormat, weights.value) if weights else None
    return Conversion(weight_format=weight_format, trust_remote_code=trust_remote_code)


def size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [list(headings), *(["-" if c is None else str(c) for c in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
