"""Detected syntaxes and `structured_outputs` through a real server."""

import json
import re

import openai
import pytest
from e2e.tasks.models import terse_decoder
from support.call_styles import STYLES
from support.models import SMALL, linked_copy, pulled, run_ovswap, scratch_folder
from support.server import ONLY_ON_REQUEST, Server, ask, eventually

SETUPS = [
    pytest.param((engine, weights), id=f"{engine}-{weights}", marks=marks)
    for weights, marks in (("random", ()), ("real", pytest.mark.long))
    for engine in ("paged", "batched")
]
SCHEMA = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "enum": ["Oban", "Leith"], "description": "Where"},
        "deep": {"type": "boolean", "description": "For ships"},
    },
    "required": ["port"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "Tides", "parameters": SCHEMA}}
]
FRENCH = {
    "type": "object",
    "properties": {"durée": {"const": ["1 année"]}},
    "required": ["durée"],
    "additionalProperties": False,
}
END_OF_TURN = "2"  # <|im_end|>
QUESTION = "When is high tide in Oban?"
# These templates let the model reason before a constraint applies, and these would never stop.
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module", params=SETUPS)
def server(request):
    engine, weights = request.param
    with scratch_folder() as home:
        model = {"path": pulled(SMALL) if weights == "real" else terse_decoder(), "engine": engine}
        with Server(home, config={"models": {"m": model}}) as server:

            def use(template):
                (home / "chat.jinja").write_text(template or "", encoding="utf-8")
                own = {"chatTemplate": "chat.jinja"} if template else {}
                server.write_config({"models": {"m": {**model, **own}}})
                server.http.post("/v1/config/reload").raise_for_status()

            server.use, server.is_tiny = use, weights == "random"
            yield server
            assert server.log.count("loaded in") == 1


def forced(server, text, **options):
    structured = {"structured_outputs": {"choice": [text]}, **NO_THINKING}
    return server.chat("m", QUESTION, max_tokens=200, extra_body=structured, **options)


def test_tool_choice_is_enforced_in_a_detected_syntax(server):
    for name in "name last", "header", "typed tags":
        server.use(STYLES[name])
        options = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 150}
        reply = server.chat("m", QUESTION, tools=TOOLS, extra_body=NO_THINKING, **options)
        (choice,) = reply.choices
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None), name
        (call,) = choice.message.tool_calls
        arguments = json.loads(call.function.arguments)
        assert arguments["port"] in ("Oban", "Leith"), name
        assert isinstance(arguments.get("deep", True), bool), name


def test_free_text_and_optional_parameters_can_be_enforced(server):
    properties = {"deep": {"type": "boolean"}, "port": {"type": "string", "maxLength": 6}}
    tools = [
        {"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}
    ]
    for style in "tagged", "python", "own quotes":
        server.use(STYLES[style])
        named = {"type": "function", "function": {"name": "f"}}
        options = {"tool_choice": named, "max_tokens": 80, "extra_body": NO_THINKING}
        reply = server.chat("m", QUESTION, tools=tools, **options)
        arguments = json.loads(reply.choices[0].message.tool_calls[0].function.arguments)
        assert arguments.keys() <= properties.keys() and len(arguments.get("port", "")) <= 6


def test_a_call_is_enforced_only_after_the_reasoning(server):
    server.use(STYLES["object"] + "<muse>")
    (choice,) = server.chat("m", QUESTION, tools=TOOLS, tool_choice="required").choices
    assert choice.message.reasoning_content and "<do>" not in choice.message.reasoning_content
    message = forced(server, "Hm.</muse>Noon.").choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Noon.")


def test_a_forced_reply_passes_through_the_parsers(server):
    server.use(STYLES["header"])
    call = '<¦one¦>fn.tide#0<¦with¦>```{"port": "Oban"}```<¦done¦>'
    text = f"<muse>Hm.</muse>Let me see.<¦all¦>{call}\n{call}<¦over¦>"
    (choice,) = forced(server, text, tools=TOOLS).choices
    message = choice.message
    assert (message.reasoning_content, message.content) == ("Hm.", "Let me see.")
    assert [each.function.arguments for each in message.tool_calls] == ['{"port": "Oban"}'] * 2
    deltas = [chunk.choices[0] for chunk in forced(server, text, tools=TOOLS, stream=True)]
    names = [each.function.name for d in deltas for each in d.delta.tool_calls or () if each.id]
    assert names == ["tide"] * 2 and deltas[-1].finish_reason == "tool_calls"
    assert forced(server, call).choices[0].message.content == call  # No tools were offered.


@pytest.mark.parametrize(
    ("structured", "pattern"),
    [
        ({"choice": ["Née à Oban", "Née à Leith 🙂"]}, "Née à (Oban|Leith 🙂)"),
        ({"json": {"enum": ["Née (1)"]}}, r'"Née \(1\)"'),
        ({"json": FRENCH}, r'\{\s*"durée"\s*:\s*\[\s*"1 année"\s*\]\s*\}'),
        ({"grammar": 'root ::= "Née"{2} [éa]'}, "NéeNée[éa]"),
        ({"regex": "[éa]{2}"}, "[éa]{2}"),
        ({"regex": r"^\d{2}/[a-c]:\d$"}, r"\d{2}/[a-c]:\d"),
        ({"json": SCHEMA}, r'\{\s*"port"\s*:\s*"(Oban|Leith)".*\}'),
        ({"json": json.dumps({"enum": [17]})}, "17"),
        ({"grammar": 'root ::= word "-" word\nword ::= "ebb" | "flow"'}, "(ebb|flow)-(ebb|flow)"),
        ({"grammar": "start: word '!' // Loud.\nword: \"ebb\" | 'flow'"}, "(ebb|flow)!"),
    ],
)
def test_structured_outputs(server, structured, pattern):
    server.use(None)
    options = {"max_tokens": 60, "temperature": 0, "extra_body": {"structured_outputs": structured}}
    (chat,) = server.chat("m", QUESTION, **options).choices
    (completion,) = server.openai.completions.create(model="m", prompt="Tide:", **options).choices
    assert (chat.finish_reason, completion.finish_reason) == ("stop", "stop")
    for text in chat.message.content, completion.text:
        assert re.fullmatch(pattern, text, re.DOTALL)


def test_bad_structured_outputs_are_refused_and_harm_nobody(server):
    server.use(None)
    bystander = server.long_stream("m", 1000 if server.is_tiny else 30)
    for structured, more, cause in (
        ({}, {}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, {}, "exactly one"),
        ({"choice": []}, {}, "choice"),
        ({"json": "{"}, {}, "json"),
        ({"regex": "(("}, {}, "cannot be enforced"),
        ({"grammar": "root ::= missing"}, {}, "cannot be enforced"),
        ({"grammar": "!!"}, {}, "cannot be enforced"),
        ({"regex": "a"}, {"tools": TOOLS, "tool_choice": "required"}, "cannot both"),
    ):
        with pytest.raises(openai.BadRequestError, match=cause):
            server.chat("m", extra_body={"structured_outputs": structured}, **more)
    assert list(bystander)[-1].choices[0].finish_reason == "length"


def test_a_reply_ends_where_its_template_ends_a_turn(serve, tiny_chat, home):
    folder = linked_copy(tiny_chat, home / "model")
    for name, key, other in (
        ("generation_config.json", "eos_token_id", 0),
        ("tokenizer_config.json", "eos_token", "<|endoftext|>"),
    ):
        content = json.loads((folder / name).read_text(encoding="utf-8"))
        (folder / name).write_text(json.dumps({**content, key: other}))
    server = serve(config={"models": {"m": {"path": folder}}})
    reply = server.chat("m", logit_bias={END_OF_TURN: 100})
    (choice,) = reply.choices
    assert (choice.finish_reason, choice.message.content) == ("stop", "")
    assert reply.usage.completion_tokens == 1


def test_apply_template_loads_nothing_and_a_bad_template_fails_alone(serve, tiny_chat, home):
    (home / "é dir").mkdir()
    file = home / "é dir/chat.jinja"
    file.write_bytes(STYLES["tagged"].replace("\n", "\r\n").encode("utf-16"))
    (home / "raises.jinja").write_text("{{ raise_exception('never') }}")
    models = {
        "own": {"path": tiny_chat},
        "m": {"path": tiny_chat, "chatTemplate": "é dir\\chat.jinja"},
        "raises": {"path": tiny_chat, "chatTemplate": "raises.jinja"},
        "missing": {"path": tiny_chat, "chatTemplate": "nowhere.jinja"},
    }
    server = serve("--watch-config", config={"models": models, **ONLY_ON_REQUEST})

    def apply(model, **fields):
        body = {"model": model, "messages": ask("Hi"), **fields}
        return server.http.post("/apply-template", json=body).json()

    turns = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    assert apply("m") == {"prompt": turns}
    listed = f"<|im_start|>system\nTools: {json.dumps(TOOLS)}<|im_end|>\n"
    assert apply("m", tools=TOOLS) == {"prompt": listed + turns}
    assert "SmolLM" in apply("own")["prompt"]
    assert "never" in apply("raises")["error"]["message"]
    assert "nowhere.jinja" in apply("missing")["error"]["message"]
    assert server.log.count("raises: nothing was learned") == 1
    assert server.states() == {"own": "cold", "m": "cold", "raises": "cold", "missing": "failed"}

    result = run_ovswap(home, "check", server.config_file)
    assert "calls: <act>NAME<k>KEY</k><v>VALUE</v></act> (learned from" in result.stdout
    assert "reasoning: between <muse> and </muse>" in result.stdout
    assert (
        "nothing learned: the model's chat template refused these messages: never" in result.stdout
    )
    assert result.returncode == 1 and "nowhere.jinja" in result.stdout

    file.write_text("New: {{ messages[0].content }}")
    eventually(lambda: apply("m") == {"prompt": "New: Hi"})
