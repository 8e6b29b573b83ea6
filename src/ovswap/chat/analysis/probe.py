"""Sample conversations, and the probe that renders them with a template."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from ovswap.chat.history import Message, render_exactly
from ovswap.chat.replies.delimiters import TAG, common_prefix, lexemes
from ovswap.chat.template_profile import HistoryRules, TemplateProfile
from ovswap.errors import BadRequest

# Words that no template contains. Each pair is in sorted order, since some templates sort keys.
QUESTION, ANSWER, THOUGHT, RESULT, SYSTEM = "qzask", "qzanswer", "qzthought", "qzresult", "qzorders"
NAMES, KEYS, VALUES = ("qztoola", "qztoolb"), ("qzkeya", "qzkeyb"), ("qzvaluea", "qzvalueb")
IDS = ("qzcallida", "qzcallidb")

TYPED_ARGUMENTS = {
    KEYS[0]: VALUES[0],
    "qzcount": 7,
    "qzflag": True,
    "qzlist": ["a", "b"],
    "qzobject": {"qzinner": "c"},
}
_STRING = {"type": "string", "description": "Text."}
SCHEMA = {
    "type": "object",
    "properties": {
        **dict.fromkeys(KEYS, _STRING),
        "qzcount": {"type": "integer", "description": "A number."},
        "qzflag": {"type": "boolean", "description": "A flag."},
        "qzlist": {"type": "array", "items": _STRING, "description": "A list."},
        "qzobject": {"type": "object", "additionalProperties": _STRING, "description": "More."},
    },
    "required": [KEYS[0]],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": SCHEMA}}
    for name in NAMES
]
SampleCall = tuple[str, Mapping[str, Any]]
ONE_CALL: list[SampleCall] = [(NAMES[0], {KEYS[0]: VALUES[0]})]
TWO_CALLS: list[SampleCall] = [*ONE_CALL, (NAMES[1], {KEYS[0]: VALUES[1]})]


def turn(role: str, content: str, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def call_turn(calls: Sequence[SampleCall], text: str = "", ids: Sequence[str] = IDS) -> Message:
    made = [
        {"id": call_id, "type": "function", "function": {"name": n, "arguments": json.dumps(a)}}
        for call_id, (n, a) in zip(ids, calls, strict=False)
    ]
    return turn("assistant", text, tool_calls=made)


ASK, REPLY = turn("user", QUESTION), turn("assistant", ANSWER)
RESULT_TURN = turn("tool", RESULT, tool_call_id=IDS[0])


@dataclass(frozen=True)
class Probe:
    """A template, and the rules that have been detected for it so far."""

    template: str
    variables: Mapping[str, Any]
    rules: HistoryRules

    def with_rules(self, **rules: Any) -> "Probe":
        return replace(self, rules=msgspec.structs.replace(self.rules, **rules))

    def render(self, messages: Sequence[Message], *, generation_prompt: bool = True) -> str:
        """Empty if the template refuses."""
        variables = {**self.variables, "add_generation_prompt": generation_prompt, "tools": TOOLS}
        profile = TemplateProfile(history=self.rules, calls=())
        try:
            copies = copy.deepcopy((messages, variables))  # A template can change them.
            return render_exactly(self.template, *copies, profile)
        except BadRequest:
            return ""

    def shows(self, messages: Sequence[Message], *words: str) -> bool:
        """Whether the sample words are all in the prompt, in this order."""
        return bool(re.search(".*".join(words), self.render(messages), re.DOTALL))

    def after_question(self, *messages: Message) -> str:
        """What is rendered after the sample question: these turns, or the generation prompt."""
        return self.render([ASK, *messages], generation_prompt=not messages).rpartition(QUESTION)[2]

    def reply(self, message: Message) -> str:
        """What a model writes for this turn: the rendering, without the turn's header."""
        text, header = self.after_question(message), self.after_question()
        shared = common_prefix(text, header)
        # Some templates put a last instruction in the middle of the header.
        rest = "".join(lexemes(header.removeprefix(shared))[-1:])
        return text.removeprefix(shared).removeprefix(rest if TAG.fullmatch(rest) else "")
