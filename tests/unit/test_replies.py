import itertools
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fuzzing import SCALE

from ovswap.chat.replies.events import Arguments, CallStart, Reasoning, Text
from ovswap.chat.replies.named_parsers import REASONING_PARSERS, TOOL_PARSERS
from ovswap.chat.replies.parser import ReplyFormat, ReplyParser

TOOLS = {"tide": {"properties": {"port": {"type": "string"}, "days": {"type": "integer"}}}}
ARGUMENTS = {"port": 'Oban "}" </x> é', "days": 2}
JSON = json.dumps(ARGUMENTS)
OBJECT = f'{{"name": "tide", "arguments": {JSON}}}'
BACKWARDS = f'{{"arguments":{JSON},"name":"tide"}}'
CODER = (
    '<tool_call>\n<function=tide>\n<parameter=port>\nOban "}" </x> é\n</parameter>\n'
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>"
)
HARMONY = f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{JSON}<|call|>"
PYTHON = """tide(port='Oban "}" </x> é', days=2)"""
MARKUP = (
    '<function name="tide"><param name="port"><![CDATA[Oban "}" </x> é]]></param>'
    '<param name="days">2</param></function>'
)
TWO_CALLS = {
    "hermes3": f"<tool_call>\n{OBJECT}</tool_call>\n<tool_call>{BACKWARDS}",
    "llama3": f'{{"name": "tide", "parameters": {JSON}}}; {OBJECT}',
    "mistral": f"[TOOL_CALLS] [{OBJECT}, {OBJECT}]",
    "devstral": f"[TOOL_CALLS]tide[ARGS]{JSON}" * 2,
    "phi4": f"functools[{OBJECT},{OBJECT}]",
    "qwen3coder": f"{CODER}\n{CODER}",
    "gptoss": f"{HARMONY}<|start|>assistant{HARMONY}",
    "granite": f"<|tool_call|>[{OBJECT}, {BACKWARDS}]",
    "lfm2": f"<|tool_call_start|>[{PYTHON}, {PYTHON}]<|tool_call_end|>",
    "minicpm5": f"{MARKUP}\n{MARKUP}",
    "gemma4": '<|tool_call>call:tide{port:<|"|>Oban "}" </x> é<|"|>,days:2}<tool_call|>' * 2,
}


def parse(pieces, name="hermes3", reasoning="qwen3", **form):
    form = ReplyFormat(
        calls=TOOL_PARSERS[name], tools=TOOLS, reasoning=REASONING_PARSERS[reasoning], **form
    )
    parser = ReplyParser(form)
    events = [event for piece in pieces for event in parser.push(piece)]
    events += parser.push("", last=True)
    merged = []
    for kind, group in itertools.groupby(events, type):
        run = list(group)
        merged += run if kind is CallStart else [kind("".join(event.text for event in run))]
    return merged


@pytest.mark.parametrize("name", TWO_CALLS)
@pytest.mark.parametrize("streaming", [False, True])
def test_two_calls_at_every_split(name, streaming):
    text = TWO_CALLS[name]
    for pieces in [list(text), *([text[:at], text[at:]] for at in range(len(text)))]:
        events = parse(pieces, name, streaming=streaming)
        assert events[::2] == [CallStart("tide")] * 2
        assert [json.loads(event.text) for event in events[1::2]] == [ARGUMENTS] * 2


@pytest.mark.parametrize("name", TWO_CALLS)
@settings(max_examples=150 * SCALE)
@given(st.data())
def test_any_output_parses_the_same_wherever_it_is_split(name, data):
    sample = TWO_CALLS[name]
    scraps = st.tuples(st.integers(0, len(sample)), st.integers(1, 90))
    extras = st.sampled_from(["<think>", "</think>", " \n", "word", "{", '"', "\\", sample[:60]])
    parts = st.lists(st.one_of(scraps.map(lambda s: sample[s[0] : sum(s)]), extras), max_size=6)
    text = data.draw(st.sampled_from(["", sample[:45], sample])) + "".join(data.draw(parts))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=8)))
    pieces = [text[a:b] for a, b in itertools.pairwise([0, *cuts, len(text)])]
    whole = parse([text], name, streaming=True)
    assert CallStart("tide") in whole or not text.startswith(sample)
    assert parse(pieces, name, streaming=True) == parse(text, name, streaming=True) == whole


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes3", 'Let me see. <tool_call>{"name": "tide", "arguments": {"port": Oban}} So.'),
        ("hermes3", '<tool_call>{"name": "tide", "arguments": {"port": "Ob'),
        ("hermes3", '<tool_call>{"arguments": {}}'),
        ("llama3", '{"name": "Ada", "parameters": {}}'),
        ("llama3", '{"answer": 42}'),
        ("mistral", "[TOOL_CALLS] nothing to call"),
        ("phi4", "import functools; functools[0]"),
        ("devstral", "[TOOL_CALLS]tide[ARGS][1]"),
        ("qwen3coder", "<function=tide><parameter=port>Oban"),
        ("gemma4", "<|tool_call>call:tide{port:Oban}"),
        ("lfm2", "<|tool_call_start|>[tide(port=__import__('os'))]"),
        ("lfm2", "[a list] of things"),
        ("mistral", '[{"name": "Ada", "arguments": {}}]'),
        ("mistral", f"For example: [{OBJECT}]"),
        ("hermes3", '{"name": "tide"}'),
    ],
)
def test_a_malformed_call_comes_back_as_text(name, text):
    assert parse(text, name, streaming=True) == [Text(text)]


def test_long_arguments_stream_before_the_call_ends():
    parser = ReplyParser(ReplyFormat(calls=TOOL_PARSERS["hermes3"], streaming=True))
    opening = '{"text": "' + "x" * 100
    assert parser.push(f'<tool_call>{{"name": "write", "arguments": {opening}') == [
        CallStart("write"),
        Arguments(opening),
    ]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("<think>\nCheck tides.\n</think>\n\nNoon.", {}),
        ("Check tides.</think>Noon.</think>", {"starts_in_reasoning": True}),
        ("<|channel>thought\nCheck tides.<channel|>Noon.", {"reasoning": "gemma4"}),
        (
            "<|channel|>analysis<|message|>Check tides.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>Noon.",
            {"name": "gptoss"},
        ),
    ],
)
def test_reasoning_is_set_apart_and_no_tag_leaks(text, options):
    assert parse(text, **options) == [Reasoning("Check tides."), Text("Noon.")]
    assert parse(text[: text.index("tides")], **options)[0] == Reasoning("Check")


@pytest.mark.parametrize("name", TWO_CALLS)
def test_work_grows_linearly(name):
    def calls_made(repeats):
        counter = itertools.count()
        text = TWO_CALLS[name].replace("Oban", "Oban " * repeats) * 2
        sys.setprofile(lambda *_: next(counter))
        try:
            parse(text, name, streaming=True)
        finally:
            sys.setprofile(None)
        return next(counter)

    assert calls_made(400) < 11 * calls_made(40)


def test_every_named_parser_has_a_sample():
    assert {*TWO_CALLS, "none"} == set(TOOL_PARSERS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mistral", f" [{OBJECT}]"),
        ("phi4", f"[{OBJECT}]"),
        ("phi4", f"<|tool_call|>[{OBJECT}]<|/tool_call|>"),
        ("hermes3", f"<think>Hm.</think>{OBJECT}"),
        ("llama3", f'<|python_tag|>{{"type": "function", "name": "tide", "parameters": {JSON}}}'),
        ("devstral", f"[TOOL_CALLS]tide[CALL_ID]abc123XYZ[ARGS]{JSON}"),
        ("qwen3coder", CODER.removeprefix("<tool_call>")),
        ("lfm2", f"[{PYTHON}]"),
    ],
)
def test_a_call_is_read_with_or_without_its_optional_tags(name, text):
    *thoughts, start, arguments = parse(text, name)
    assert (start, json.loads(arguments.text)) == (CallStart("tide"), ARGUMENTS)
    assert thoughts in ([], [Reasoning("Hm.")])


def test_a_json_answer_is_not_held_back_as_a_possible_call():
    parser = ReplyParser(ReplyFormat(calls=TOOL_PARSERS["llama3"], tools=TOOLS, streaming=True))
    assert "".join(each.text for each in parser.push('{"answer": "It is')) == '{"answer": "It is'


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, " true\n", " true\n"),
        ({"type": "number"}, "1.5", 1.5),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "False", False),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({}, '{"a": 1}', {"a": 1}),
        ({"type": "string"}, "a</parameter> b", "a</parameter> b"),
    ],
)
def test_tagged_values_are_typed_by_the_schema(schema, text, value):
    tool = {"properties": {"x": schema}, "$defs": {"code": {"type": "string"}}}
    parser = ReplyParser(ReplyFormat(calls=TOOL_PARSERS["qwen3coder"], tools={"f": tool}))
    call = f"<function=f><parameter=x>\n{text}\n</parameter></function>"
    assert parser.push(call, last=True)[1] == Arguments(json.dumps({"x": value}))
