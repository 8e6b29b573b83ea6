"""Sample conversations, and a template that can be asked about them."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from ovswap.chat.history import Message, render_exactly
from ovswap.chat.replies.marks import TAG, common_start, pieces
from ovswap.chat.template_profile import HistoryRules, TemplateProfile
from ovswap.errors import BadRequest

# Words that no template has of its own. Those of a kind sort in this order, as some sort them.
QUESTION, ANSWER, THOUGHT, RESULT, ORDERS = "qzask", "qzanswer", "qzthought", "qzresult", "qzorders"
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


def calling(calls: Sequence[SampleCall], text: str = "", ids: Sequence[str] = IDS) -> Message:
    made = [
        {"id": call_id, "type": "function", "function": {"name": n, "arguments": json.dumps(a)}}
        for call_id, (n, a) in zip(ids, calls, strict=False)
    ]
    return turn("assistant", text, tool_calls=made)


def result(call_id: str = IDS[0]) -> Message:
    return turn("tool", RESULT, tool_call_id=call_id)


ASK = turn("user", QUESTION)


@dataclass(frozen=True)
class Probe:
    """A template, and the rules that have been learned of it so far."""

    template: str
    variables: Mapping[str, Any]
    rules: HistoryRules

    def having(self, **rules: Any) -> "Probe":
        return replace(self, rules=msgspec.structs.replace(self.rules, **rules))

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        """Empty if the template refuses."""
        usual = {**self.variables, "add_generation_prompt": True, "tools": TOOLS}
        profile = TemplateProfile(history=self.rules, calls=())
        try:
            given = copy.deepcopy((messages, usual | variables))  # A template can change them.
            return render_exactly(self.template, *given, profile)
        except BadRequest:
            return ""

    def shows(self, messages: Sequence[Message], *words: str, **variables: Any) -> bool:
        """Whether the words are all in the prompt, in this order."""
        rest = self.render(messages, **variables)
        for word in words:
            _, found, rest = rest.partition(word)
            if not found:
                return False
        return True

    def after_question(self, *messages: Message, **variables: Any) -> str:
        prompt = self.render([ASK, *messages], add_generation_prompt=not messages, **variables)
        return prompt.rpartition(QUESTION)[2]

    def reply(self, message: Message) -> str:
        """What a model writes for this turn: the rendering, without the turn's header."""
        text, header = self.after_question(message), self.after_question()
        shared = common_start(text, header)
        # Some templates put a last instruction in the midst of the header.
        rest = "".join(pieces(header.removeprefix(shared))[-1:])
        return text.removeprefix(shared).removeprefix(rest if TAG.fullmatch(rest) else "")
