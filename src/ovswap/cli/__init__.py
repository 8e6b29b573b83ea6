"""The commands."""

import sys

from ovswap.errors import OvswapError


def main() -> None:
    from ovswap.cli.commands import app

    try:
        app(prog_name="ovswap")
    except OvswapError as error:
        sys.exit(f"ovswap: {error}")
