"""python -m ovswap.chat.renderer: run chat templates in a sandbox.

A template is untrusted code. Jinja's sandbox keeps it from reaching anything, but only a separate
process can be killed while it computes a huge power or string.
"""

import msgspec

from ovswap.chat.analysis.analyze import analyze_template
from ovswap.chat.history import render_conversation
from ovswap.chat.template_jobs import Analyze, Render
from ovswap.errors import BadRequest, OvswapError
from ovswap.protocol.sandbox import Answer, answer_questions
from ovswap.system import host

_MAX_MEMORY = 1 << 30
_MAX_CHARACTERS = 1 << 26

_decode = msgspec.json.Decoder(Analyze | Render).decode


def _perform(job: Analyze | Render) -> bytes:
    if isinstance(job, Analyze):
        return msgspec.json.encode(analyze_template(job.template, job.special_tokens, job.tags))
    text = render_conversation(job.template, job.messages, job.variables, job.profile)
    if len(text) > _MAX_CHARACTERS:
        raise BadRequest(f"the prompt would have more than {_MAX_CHARACTERS:,} characters")
    return text.encode(errors="replace")


def _answer(line: bytes) -> Answer:
    try:
        return Answer(200, _perform(_decode(line)))
    except OvswapError as error:
        return Answer(error.status, str(error)[:2000].encode(errors="replace"))


host.die_with_parent()
host.limit_own_memory(_MAX_MEMORY)
answer_questions(_answer)
