"""Find out what a conversation must look like for a template to show all of it."""

import itertools
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from ovswap.chat.analysis.probe import (
    ANSWER,
    ASK,
    KEYS,
    NAMES,
    ONE_CALL,
    QUESTION,
    REPLY,
    RESULT,
    RESULT_TURN,
    SYSTEM,
    THOUGHT,
    TWO_CALLS,
    VALUES,
    Probe,
    call_turn,
    turn,
)
from ovswap.chat.template_profile import PastCalls
from ovswap.chat.templates import variables_of

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
_LONG_ID = "call_0123456789abcdefghij"

_Rules = dict[str, Any]


def detect_history_rules(probe: Probe) -> Probe:
    """Each rule is the first of its candidates under which nothing is refused or left out."""
    for detect in _content, _tools, _order, _past_calls, _results, _reasoning:
        probe = detect(probe)
    return probe


def _first(probe: Probe, candidates: Iterable[_Rules], works: Callable[[Probe], bool]) -> Probe:
    return next(filter(works, (probe.with_rules(**rules) for rules in candidates)), probe)


def _either(probe: Probe, rule: str, works: Callable[[Probe], bool]) -> Probe:
    return _first(probe, ({rule: False}, {rule: True}), works)


def _content(probe: Probe) -> Probe:
    # Some templates fail with tools, and some without.
    candidates = (
        {"content_in_parts": in_parts, "tools_variable": name}
        for in_parts, name in itertools.product((False, True), (None, "tools"))
    )
    return _first(probe, candidates, lambda p: p.shows([ASK], QUESTION))


def _order(probe: Probe) -> Probe:
    system, late = turn("system", SYSTEM), turn("system", THOUGHT)
    if not probe.shows([system, ASK], SYSTEM):
        probe = probe.with_rules(system="nowhere")
    elif not probe.shows([system, ASK, REPLY, late, ASK], SYSTEM, ANSWER, THOUGHT):
        probe = probe.with_rules(system="first")
    repeats = [ASK, turn("user", RESULT), REPLY, turn("assistant", THOUGHT), ASK]
    probe = _either(probe, "merges_repeated_roles", lambda p: p.shows(repeats, RESULT, THOUGHT))
    return _either(probe, "opens_with_user", lambda p: p.shows([REPLY, ASK], ANSWER, QUESTION))


def _tools(probe: Probe) -> Probe:
    others = (name for name in variables_of(probe.template) if re.search("tools|functions", name))
    candidates: list[_Rules] = [
        {"tools_variable": name, "tools_as_text": as_text}
        for name in dict.fromkeys(("tools", *sorted(others)))
        for as_text in (False, True)
    ]
    candidates.append({"tools_variable": None, "tools_in_system": True})
    return _first(probe, candidates, lambda p: p.shows([ASK], *NAMES))


def _past_calls(probe: Probe) -> Probe:
    def written(form: PastCalls, *turns: dict[str, Any]) -> str:
        return probe.with_rules(past_calls=form).after_question(*turns)

    def is_shown(text: str) -> bool:
        as_json_twice = json.dumps(json.dumps(KEYS[0]))[1:-1]
        return NAMES[0] in text and VALUES[0] in text and as_json_twice not in text

    call = call_turn(ONE_CALL, ids=[_LONG_ID])
    for ids, as_text in itertools.product(("any", "short", "named"), (False, True)):
        form = PastCalls(ids=ids, arguments_as_text=as_text)  # type: ignore[arg-type]
        forms = [form, replace(form, null_content=True)]
        if working := [each for each in forms if is_shown(written(each, call))]:
            # An empty string can make a template add an empty turn, and null the word None.
            form = min(working, key=lambda each: len(written(each, call)))
            break
    else:
        return probe.with_rules(past_calls=None)
    if f"functions.{NAMES[0]}:0" in written(form, call):
        form = replace(form, ids="named")  # Its results will refer to the call by that.
    form = replace(
        form,
        one_at_a_time=VALUES[1] not in written(form, call_turn(TWO_CALLS)),
        text_apart=VALUES[0] not in written(form, call_turn(ONE_CALL, ANSWER)),
    )
    return probe.with_rules(past_calls=form)


def _results(probe: Probe) -> Probe:
    loop = [ASK, call_turn(ONE_CALL) if probe.rules.past_calls else REPLY, RESULT_TURN]
    # A template that prints any role it is given does not mean that its model knows this one.
    knows_tools = probe.rules.past_calls or probe.rules.shows_tools
    candidates = [{"results": each} for each in ("plain", "named") if knows_tools]
    candidates.append({"results": "as user"})
    probe = _first(probe, candidates, lambda p: p.shows(loop, RESULT))
    more = turn("user", THOUGHT)
    return _either(probe, "answers_results", lambda p: p.shows([*loop, more], RESULT, THOUGHT))


def _reasoning(probe: Probe) -> Probe:
    candidates: list[_Rules] = [{"reasoning_field": name} for name in _REASONING_FIELDS]
    candidates.append({"reasoning_in_parts": True})
    return _first(probe, candidates, lambda p: bool(reasoning_turn(p)))


def reasoning_turn(probe: Probe) -> str:
    """A turn with reasoning, if the template shows one. Some do so only before a call."""
    turns = [REPLY, *([call_turn(ONE_CALL)] if probe.rules.past_calls else ())]
    texts = (probe.after_question({**each, "reasoning_content": THOUGHT}) for each in turns)
    # A template that merely prints a list of parts has not understood it.
    return next((text for text in texts if re.search(rf"{THOUGHT}(?!['\"])", text)), "")
