"""python -m ovswap.worker.text.checks [xgrammar]: answer the front's checks."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import psutil

from ovswap.protocol.checks import Check, CheckJson, TryLlguidance, TryXgrammar
from ovswap.protocol.constraints import Unenforceable
from ovswap.protocol.sandbox import Answer, answer_questions
from ovswap.system import host
from ovswap.worker.text.checks.json_schema import SchemaError, check_json
from ovswap.worker.text.checks.llguidance_trial import try_llguidance

_SPARE_MEMORY = 1 << 30
_STACK_BYTES = 1 << (20 if sys.platform == "win32" else 22)
"""Half of what a worker's threads have, so that what fits here fits there."""

if "xgrammar" in sys.argv:
    from ovswap.worker.text.checks.xgrammar_trial import try_xgrammar

    _SPARE_MEMORY *= 3  # OpenVINO's threads and plugins take addresses that they never use.


def _perform(line: bytes) -> Answer:
    try:
        match check := msgspec.json.decode(line, type=Check):
            case CheckJson(schema, text):
                check_json(schema, text)
            case TryLlguidance(constraint):
                try_llguidance(constraint)
            case TryXgrammar():
                try_xgrammar(check)
    except (SchemaError, Unenforceable) as error:
        return Answer(400, str(error).encode(errors="replace"))
    return Answer(200)


def main() -> None:
    host.die_with_parent()
    host.limit_own_memory(psutil.Process().memory_info().vms + _SPARE_MEMORY)
    threading.stack_size(_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        answer_questions(lambda line: thread.submit(_perform, line).result())


main()
