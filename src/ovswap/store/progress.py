"""Tell the user what a pull is doing. A server that is pulling shows the last line."""

import sys


def print_status(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
