import itertools
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovswap.text.history import render_conversation
from ovswap.text.replies.events import Arguments, CallStart, Reasoning, Text
from ovswap.text.replies.parser import ReplyFormat, ReplyParser
from ovswap.text.replies.syntaxes import (
    REASONING_SYNTAXES,
    TOOL_SYNTAXES,
    choose_tool_syntax,
)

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
TWO_CALLS = {
    "hermes3": f"<tool_call>\n{OBJECT}</tool_call>\n<tool_call>{BACKWARDS}",
    "llama3": f'{{"name": "tide", "parameters": {JSON}}}; {OBJECT}',
    "mistral": f"[TOOL_CALLS] [{OBJECT}, {OBJECT}]",
    "devstral": f"[TOOL_CALLS]tide[ARGS]{JSON}" * 2,
    "phi4": f"functools[{OBJECT},{OBJECT}]",
    "qwen3coder": f"{CODER}\n{CODER}",
    "gptoss": f"{HARMONY}<|start|>assistant{HARMONY}",
    "gemma4": '<|tool_call>call:tide{port:<|"|>Oban "}" </x> é<|"|>,days:2}<tool_call|>' * 2,
}


def parse(pieces, name="hermes3", reasoning="qwen3", **form):
    form = ReplyFormat(
        calls=TOOL_SYNTAXES[name], tools=TOOLS, reasoning=REASONING_SYNTAXES[reasoning], **form
    )
    parser = ReplyParser(form)
    events = [event for piece in pieces for event in parser.push(piece)] + parser.push(
        "", last=True
    )
    merged = []
    for kind, group in itertools.groupby(events, type):
        run = list(group)
        merged += run if kind is CallStart else [kind("".join(event.text for event in run))]
    return merged


@pytest.mark.parametrize("name", TOOL_SYNTAXES)
@pytest.mark.parametrize("streaming", [False, True])
def test_two_calls_at_every_split(name, streaming):
    text = TWO_CALLS[name]
    for pieces in [list(text), *([text[:at], text[at:]] for at in range(len(text)))]:
        events = parse(pieces, name, streaming=streaming)
        assert events[::2] == [CallStart("tide")] * 2
        assert [json.loads(event.text) for event in events[1::2]] == [ARGUMENTS] * 2


@pytest.mark.parametrize("name", TOOL_SYNTAXES)
@settings(max_examples=150)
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
    ],
)
def test_a_malformed_call_comes_back_as_text(name, text):
    assert parse(text, name, streaming=True) == [Text(text)]


def test_long_arguments_stream_before_the_call_ends():
    parser = ReplyParser(ReplyFormat(calls=TOOL_SYNTAXES["hermes3"], streaming=True))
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


@pytest.mark.parametrize("name", TOOL_SYNTAXES)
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


def test_the_syntax_is_chosen_from_the_template():
    assert choose_tool_syntax("[TOOL_CALLS] [ARGS]", None) is TOOL_SYNTAXES["devstral"]
    assert choose_tool_syntax("<tool_call> <parameter=", None) is TOOL_SYNTAXES["qwen3coder"]
    assert choose_tool_syntax("<tool_call>", "mistral") is TOOL_SYNTAXES["mistral"]
    assert choose_tool_syntax("<tool_call>", "none") is None


def test_a_late_system_message_stays_in_place_even_in_a_strict_template():
    template = (
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
        "{{ raise_exception('no') }}{% endif %}{{ m.role }}:{{ m.content }};{% endfor %}"
    )
    roles = "system", "user", "assistant", "system", "user"
    messages = [{"role": role, "content": str(number)} for number, role in enumerate(roles)]
    assert (
        render_conversation(template, messages, {}, None)
        == "system:0;user:1;assistant:2;user:3\n\n4;"
    )


def test_a_template_that_reads_only_parts_still_gets_the_text():
    template = "{% for p in messages[0].content if p.type == 'text' %}{{ p.text }}{% endfor %}"
    assert render_conversation(template, [{"role": "user", "content": "Hi"}], {}, None) == "Hi"
