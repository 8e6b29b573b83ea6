"""python -m ovswap.worker.text.zero_copy: a `ZeroCopyTrial` in, a line for the log out."""

import os
import sys
import traceback

import msgspec

from ovswap.protocol.zero_copy import ZeroCopyTrial
from ovswap.system import host
from ovswap.worker.text.zero_copy.trial import Trial


def main() -> None:
    host.die_with_parent()
    answer = os.dup(1)
    os.dup2(2, 1)  # The plugin prints.
    try:
        trial = Trial(msgspec.json.decode(sys.stdin.buffer.read(), type=ZeroCopyTrial))
        os.write(answer, trial.run().describe().encode())
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


main()
