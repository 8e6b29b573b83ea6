import functools
import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.call_styles import STYLES, TEMPLATES, each_template
from support.fuzzing import SCALE

from ovswap.chat.analysis.analyze import analyze_template
from ovswap.chat.history import render_conversation
from ovswap.chat.replies.events import Arguments, CallStart, Reasoning, Text
from ovswap.chat.replies.named_parsers import HERMES, TOOL_PARSERS
from ovswap.chat.replies.parser import ReplyFormat, ReplyParser
from ovswap.chat.replies.syntaxes import ReasoningSyntax

# The last needs a Jinja in which macros see their callers' variables. The rest never write a call.
WRITE_NO_CALLS = {
    *("HuggingFaceTB-SmolLM3-3B", "LFM2-8B-A1B", "LFM2.5-Instruct", "google-gemma-2-2b-it"),
    *("ibm-granite-granite-3.3-2B-Instruct", "microsoft-Phi-3.5-mini-instruct", "MiroThinker"),
}
SPECIAL = {"bos_token": "<s>", "eos_token": "</s>"}
TYPES = {
    "port": "string",
    "code": "string",
    "days": "integer",
    "depth": "number",
    "spring": "boolean",
    "boats": "array",
    "crew": "object",
}
SCHEMA = {
    "type": "object",
    "properties": {key: {"type": kind, "description": key} for key, kind in TYPES.items()},
    "required": ["port"],
}
SCHEMAS = {"tide_times": SCHEMA, "moor": SCHEMA}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Use it.", "parameters": SCHEMA}}
    for name in SCHEMAS
]
ARGUMENTS = {
    "port": "Oban's \"bay\", <b>é</b> {x}\n  print('a') \\ 🙂",
    "code": "007",
    "days": -2,
    "depth": 1.5,
    "spring": False,
    "boats": ["a, b", "c"],
    "crew": {"cook": {"age": 3}},
}
CALLS = [("tide_times", ARGUMENTS), ("moor", {"port": "Leith"})]
CHATML = "{% for m in messages %}CHECK<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"


@functools.cache
def profile_of(template, *tokens):
    return analyze_template(template, SPECIAL, tokens)


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(calls, text="", **fields):
    made = [
        {
            "id": f"call_{at}",
            "type": "function",
            "function": {"name": n, "arguments": json.dumps(a)},
        }
        for at, (n, a) in enumerate(calls)
    ]
    return turn("assistant", text, tool_calls=made, **fields)


def render(template, messages, profile=None, **variables):
    usual = {**SPECIAL, "tools": TOOLS, "add_generation_prompt": True}
    return render_conversation(
        template, messages, usual | variables, profile or profile_of(template)
    )


def reply_written_by(template, message):
    """Cut out of a whole rendering, with no help from the analysis but the turn's end."""
    question = [turn("user", "Well?")]
    header = render(template, question).rpartition("Well?")[2]
    text = render(template, [*question, message], add_generation_prompt=False)
    text = text.rpartition("Well?")[2]
    shared = len(list(itertools.takewhile(lambda p: p[0] == p[1], zip(header, text, strict=False))))
    if shared < len(header) and header.rfind("<", 0, shared) > header.rfind(">", 0, shared):
        shared = header.rfind("<", 0, shared)
    end = profile_of(template).turn_end
    return text[shared:].partition(end)[0] if end else text[shared:]


def parse(template, pieces, **options):
    profile = profile_of(template)
    form = ReplyFormat(
        calls=profile.calls,
        tools=SCHEMAS,
        reasoning=profile.reasoning,
        around_content=profile.around_content,
        **options,
    )
    parser = ReplyParser(form)
    events = [event for piece in pieces for event in parser.push(piece)]
    merged = []
    for kind, group in itertools.groupby(events + parser.push("", last=True), type):
        run = list(group)
        merged += run if kind is CallStart else [kind("".join(event.text for event in run))]
    return merged


def calls_in(events):
    assert [type(event) for event in events] == [CallStart, Arguments] * (len(events) // 2), events
    pairs = zip(events[::2], events[1::2], strict=True)
    return [(start.name, json.loads(arguments.text)) for start, arguments in pairs]


def has_in_order(text, *words):
    for word in words:
        assert word in text, word
        text = text.partition(word)[2]
    return True


@each_template
def test_a_templates_own_calls_parse_back_wherever_they_are_split(name):
    template = TEMPLATES[name]
    profile = profile_of(template)
    assert (profile.calls_from == "calls") == (name not in WRITE_NO_CALLS)
    form = profile.history.past_calls
    calls = CALLS[:1] if form and form.one_at_a_time else CALLS
    text = reply_written_by(template, calling(calls))
    splits = [[text], list(text), *([text[:at], text[at:]] for at in range(1, len(text), 7))]
    for pieces in splits:
        # Exactly, so that False is not taken for 0.
        found = calls_in(parse(template, pieces, streaming=True))
        assert repr(sorted_keys(found)) == repr(sorted_keys(calls))
    assert calls_in(parse(template, [text])) == calls


def sorted_keys(calls):
    return [(name, sorted(arguments.items())) for name, arguments in calls]


@each_template
def test_a_whole_tool_loop_is_shown(name):
    messages = [
        turn("system", "Be brief."),
        turn("assistant", "Ahoy."),
        turn("user", "Tides?"),
        turn("user", "Please."),
        calling([("moor", {"port": "Wick"}), ("moor", {"port": "Leith"})], reasoning_content="Hm."),
        turn("tool", "14:05", tool_call_id="call_0"),
        turn("tool", "15:06", tool_call_id="call_1"),
        turn("user", "And Oban?"),
        calling([("moor", {"port": "Troon"})], "Let me see.", reasoning_content="Hm."),
        turn("tool", "16:07", tool_call_id="call_0"),
        turn("assistant", "At four."),
        turn("system", "Be polite."),
        turn("user", "Thanks."),
    ]
    prompt = render(TEMPLATES[name], messages)
    assert "tide_times" in prompt and "Be brief." in prompt
    later = "And Oban?", "Troon", "16:07", "At four.", "Be polite.", "Thanks."
    assert has_in_order(prompt, "Ahoy.", "Tides?", "Please.", "Wick", "Leith", "15:06", *later)
    assert has_in_order(prompt, "Wick", "14:05", "15:06")


@each_template
def test_an_answer_comes_back_without_the_templates_delimiters(name):
    text = reply_written_by(TEMPLATES[name], turn("assistant", "At noon."))
    assert "".join(event.text for event in parse(TEMPLATES[name], text)).strip() == "At noon."


@each_template
def test_tools_with_few_fields_or_unusual_schemas_reach_the_prompt(name):
    unusual = {"a": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "b": {"type": "array"}}
    for function in {}, {"description": "", "parameters": {"properties": unusual}}:
        tools = [{"type": "function", "function": {"name": "weigh_anchor", **function}}]
        assert "weigh_anchor" in render(TEMPLATES[name], [turn("user", "Hi")], tools=tools)
    text = reply_written_by(TEMPLATES[name], calling([("moor", {})]))
    assert calls_in(parse(TEMPLATES[name], text)) == [("moor", {})]


@pytest.mark.parametrize("style", STYLES)
@settings(max_examples=25 * SCALE)
@given(st.text("ab <>/\"'\\&{}[](),=:\né", max_size=12), st.data())
def test_any_string_survives_each_style(style, port, data):
    calls = [("moor", {"port": port, "days": 1}), ("moor", {"port": port})]
    text = reply_written_by(STYLES[style], calling(calls))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=6)))
    pieces = [text[a:b] for a, b in itertools.pairwise([0, *cuts, len(text)])]
    assert calls_in(parse(STYLES[style], pieces, streaming=True)) == calls


def test_reasoning_tags_and_their_field_are_detected():
    template = STYLES["object"]
    text = reply_written_by(template, turn("assistant", "Noon.", reasoning_content="Tides."))
    assert text == "<muse>Tides.</muse>Noon."
    assert parse(template, text) == [Reasoning("Tides."), Text("Noon.")]


def test_reasoning_that_a_template_only_cuts_away_is_known_too():
    template = CHATML.replace("m.content", "m.content.split('</my:think>')[-1]")
    assert profile_of(template).reasoning == ReasoningSyntax("<my:think>", "</my:think>")
    assert profile_of(CHATML).reasoning is None


def test_tools_inside_the_system_message_and_tags_from_the_tokenizer():
    template = CHATML.replace("CHECK", "{% if m.tools %}<|list|>{{ m.tools + '' }}{% endif %}")
    profile = profile_of(template, "<|tool_call|>", "<|/tool_call|>")
    prompt = render(template, [turn("user", "Hi"), calling(CALLS[1:])], profile)
    listed = json.dumps([tool["function"] for tool in TOOLS])
    call = '<|tool_call|>[{"name": "moor", "arguments": {"port": "Leith"}}]<|/tool_call|>'
    assert prompt == f"<|list|>{listed}<|system|><|end|><|user|>Hi<|end|><|assistant|>{call}<|end|>"
    assert profile.turn_end == "<|end|>"


def test_a_template_that_knows_nothing_of_tools_is_told_and_any_known_syntax_is_read():
    template = CHATML.replace("CHECK", "")
    prompt = render(template, [turn("user", "Hi"), calling(CALLS[1:]), turn("tool", "14:05")])
    written = HERMES.write(CALLS[1:])
    assert has_in_order(prompt, "tide_times", "<tool_call>", "Hi", written, "<|user|>", "14:05")
    for name in "hermes3", "lfm2", "qwen3coder", "mistral":
        assert calls_in(parse(template, TOOL_PARSERS[name][0].write(CALLS))) == CALLS


def test_a_named_parser_overrides_what_was_detected():
    profile = profile_of(STYLES["object"]).with_parsers("mistral", "none")
    assert (profile.calls, profile.reasoning) == (TOOL_PARSERS["mistral"], None)


def test_a_late_system_message_stays_in_place_even_in_a_strict_template():
    check = "{% if m.role == 'system' and not loop.first %}{{ raise_exception('no') }}{% endif %}"
    roles = "system", "user", "assistant", "system", "user"
    messages = [turn(role, str(number)) for number, role in enumerate(roles)]
    assert render(CHATML.replace("CHECK", check), messages, tools=None) == (
        "<|system|>0<|end|><|user|>1<|end|><|assistant|>2<|end|><|user|>3\n\n4<|end|>"
    )


def test_a_user_may_follow_a_result_where_the_template_forbids_it():
    check = (
        "{% if m.role == 'user' and loop.previtem and loop.previtem.role != 'assistant' %}"
        "{{ raise_exception('no') }}{% endif %}"
    )
    template = STYLES["object"].replace("<|im_start|>{{ m.role }}", check + "{{ m.role }}")
    messages = [turn("user", "A?"), calling(CALLS[1:]), turn("tool", "14:05"), turn("user", "B?")]
    assert has_in_order(render(template, messages), "Leith", "14:05", "assistant", "user", "B?")


def test_a_template_that_reads_only_parts_still_gets_the_text():
    template = "{% for p in messages[0].content if p.type == 'text' %}{{ p.text }}{% endfor %}"
    assert render(template, [turn("user", "Hi")], tools=None) == "Hi"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('never') }}", "never"),
        ("{% for %}", "broken at line 1"),
        ("Always the same.", "does not show a user's message"),
    ],
)
def test_a_template_that_cannot_be_analyzed_says_why(template, cause):
    assert cause in profile_of(template).problem


def test_calls_that_cannot_be_understood_are_replaced_by_ones_that_can():
    template = STYLES["object"].replace("f.arguments | tojson", "f.arguments.values() | join(' ')")
    assert profile_of(template).calls_from == "nothing"
    assert HERMES.write(CALLS[1:]) in render(template, [turn("user", "Hi"), calling(CALLS[1:])])
