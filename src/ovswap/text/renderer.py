"""python -m ovswap.text.renderer: render conversations, a line of JSON in and a frame out for each.

A template is a stranger's program. The sandbox keeps it from reaching anything, but only a process
of its own can be stopped in the midst of a huge power or string.
"""

import json
import sys

import msgspec

from ovswap.errors import BadRequest, OvswapError
from ovswap.protocol import FRAME_HEADER
from ovswap.system import host
from ovswap.text.history import render_conversation
from ovswap.text.replies.syntaxes import TOOL_SYNTAXES

_MOST_MEMORY = 1 << 30
_MOST_CHARACTERS = 1 << 26


def main() -> None:
    host.die_with_parent()
    host.limit_own_memory(_MOST_MEMORY)
    for line in sys.stdin.buffer:
        try:
            template, messages, variables, syntax = json.loads(line)
            text = render_conversation(template, messages, variables, TOOL_SYNTAXES.get(syntax))
            if len(text) > _MOST_CHARACTERS:
                raise BadRequest(f"the prompt would have more than {_MOST_CHARACTERS:,} characters")
            status = 200
        except OvswapError as error:
            status, text = error.status, str(error)[:2000]
        answer = msgspec.msgpack.encode((status, text.encode(errors="replace")))
        sys.stdout.buffer.write(FRAME_HEADER.pack(len(answer)) + answer)
        sys.stdout.buffer.flush()


main()
