"""A reply fits its JSON Schema or is refused, and no schema or grammar can harm a worker."""

import datetime
import json
import threading
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from e2e.tasks.models import terse_decoder
from support.call_styles import STYLES
from support.models import linked_copy, scratch_folder
from support.server import Server, ask

from ovswap.protocol.constraints import Pattern
from ovswap.protocol.loading import Load
from ovswap.protocol.text import Generate, Sampling, Tokens
from ovswap.worker.text.genai.batched import BatchedEngine
from ovswap.worker.text.genai.grammar_check import GrammarCheck

ENGINES = ["paged", "batched"]
RED = {"const": "red"}
TWICE = {"type": "array", "items": RED, "minItems": 2, "maxItems": 2}
REPEATS = {**TWICE, "uniqueItems": True}
CHAT = "/v1/chat/completions"


def record(**properties):
    shape = {"properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "object", **shape}


# Whatever the model prefers, each one's grammar allows only replies that break the keyword.
BROKEN = {
    "uniqueItems": REPEATS,
    "not": {**RED, "not": RED},
    "contains": {**TWICE, "contains": {"const": "green"}},
    "then": {**record(a=RED), "if": {"required": ["a"]}, "then": {"required": ["b"]}},
    "propertyNames": {"const": {"a": 1}, "propertyNames": {"const": "b"}},
    "dependentRequired": {**record(a=RED), "dependentRequired": {"a": ["b"]}},
    "oneOf": {"oneOf": [RED, {"enum": ["red"]}]},
    "pattern": {**RED, "type": "string", "pattern": "^(?!r)"},
}


@pytest.fixture(scope="module")
def server():
    with scratch_folder() as home:
        models = {engine: {"path": terse_decoder(), "engine": engine} for engine in ENGINES}
        (home / "tagged.jinja").write_text(STYLES["tagged"], encoding="utf-8")
        models["tagged"] = {"base": "paged", "chatTemplate": "tagged.jinja"}
        with Server(home, config={"models": models}) as server:
            yield server
            assert server.log.count("loaded in") <= len(ENGINES), "a worker was replaced"


def post(server, path, model="paged", **fields):
    usual = {"model": model, "max_tokens": 200, "temperature": 0, "stream": False}
    return server.http.post(path, json=usual | fields)


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "x", "strict": True, "schema": schema}}


def answer(server, schema, model="paged", **fields):
    fields |= {"messages": ask("Hi"), "response_format": as_format(schema)}
    return post(server, CHAT, model, **fields)


def assert_refused(reply, cause):
    assert reply.status_code == 400 and cause in reply.text, reply.text


@pytest.mark.parametrize("model", ENGINES)
@pytest.mark.parametrize("keyword", BROKEN)
def test_a_reply_that_breaks_a_keyword_is_refused_by_its_name(server, model, keyword):
    assert_refused(answer(server, BROKEN[keyword], model), keyword)


def test_what_only_xgrammar_ignores_is_refused_too(server):
    for keyword, schema in {
        "multipleOf": {"type": "integer", "minimum": 7, "maximum": 7, "multipleOf": 5},
        "minLength": {**RED, "minLength": 9},
    }.items():
        assert_refused(answer(server, schema, "batched"), keyword)


@pytest.mark.parametrize("stream", [False, True])
def test_every_dialect_refuses_before_it_sends_any_text(server, stream):
    chat, text = {"messages": ask("Hi")}, {"prompt": "Hi"}
    wanted = {"type": "json_schema", "name": "x", "schema": REPEATS}
    for_ollama = {"format": REPEATS, "options": {"temperature": 0}}
    for path, fields in (
        (CHAT, {**chat, "response_format": as_format(REPEATS)}),
        (CHAT, {**chat, "guided_json": REPEATS, "skip_special_tokens": False, "n": 2}),
        ("/v1/completions", {**text, "structured_outputs": {"json": REPEATS}}),
        ("/v1/responses", {"input": "Hi", "text": {"format": wanted}}),
        ("/v1/messages", {**chat, "output_config": {"format": wanted}}),
        ("/api/chat", {**chat, **for_ollama}),
        ("/api/generate", {**text, **for_ollama, "raw": True}),
        ("/completion", {**text, "json_schema": REPEATS}),
    ):
        assert_refused(post(server, path, stream=stream, **fields), "uniqueItems")


def test_a_stream_that_turns_out_wrong_ends_in_an_error(server):
    *_, last = answer(server, BROKEN["oneOf"], stream=True).text.strip().split("\n\n")
    assert "oneOf" in json.loads(last.removeprefix("data: "))["error"]["message"]


def test_a_reply_that_was_cut_says_so(server):
    assert answer(server, REPEATS, max_tokens=2).json()["choices"][0]["finish_reason"] == "length"
    assert_refused(answer(server, TWICE, stop=[","]), "stop string")


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    model_config = {"extra": "forbid"}


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    model_config = {"extra": "forbid"}


class Home(pydantic.BaseModel):
    """A home."""

    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    since: datetime.date = pydantic.Field(examples=["2020-01-01"])
    tags: set[Literal["old", "new"]] = pydantic.Field(max_length=1)
    title: Literal["a"] = pydantic.Field("a", deprecated=True, json_schema_extra={"format": "odd"})
    model_config = {"extra": "forbid"}


ORDINARY = {
    "pydantic": Home.model_json_schema(),
    "zod": {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **record(
            scores={**record(a=RED), "propertyNames": {"type": "string"}},
            mail={"const": "a@b.io", "format": "email", "pattern": r"^(?!\.)[a-z]+@[a-z.]+$"},
        ),
    },
    "careless": {**record(a={**RED, "required": True, "description": None}), "title": 3},
}


@pytest.mark.parametrize("model", ENGINES)
@pytest.mark.parametrize("source", ORDINARY)
def test_ordinary_schemas_are_answered(server, model, source):
    reply = answer(server, ORDINARY[source], model)
    (choice,) = reply.raise_for_status().json()["choices"]
    value = json.loads(choice["message"]["content"])
    if source == "careless":
        assert value == {"a": "red"}
    else:
        jsonschema.validate(value, ORDINARY[source])


def test_a_held_stream_brings_the_whole_answer(server):
    schema = {"type": "array", "items": RED, "minItems": 1, "maxItems": 1, "uniqueItems": True}
    stream = server.chat("paged", max_tokens=50, response_format=as_format(schema), stream=True)
    choices = [chunk.choices[0] for chunk in stream]
    assert json.loads("".join(each.delta.content for each in choices)) == ["red"]
    assert choices[-1].finish_reason == "stop"


def test_a_schema_may_not_refer_to_a_file(server, home):
    (file := home / "schema.json").write_text(json.dumps(RED))
    assert_refused(answer(server, {"$ref": file.as_uri()}), "not valid")


@pytest.mark.parametrize("model", [*ENGINES, "tagged"])
def test_only_a_strict_tool_is_held_to_its_schema(server, model):
    def call(schema, strict):
        function = {"name": "paint", "parameters": record(colours=schema), "strict": strict}
        fields = {"tools": [{"function": function}], "tool_choice": {"function": function}}
        fields |= {"chat_template_kwargs": {"enable_thinking": False}}
        return post(server, CHAT, model, messages=ask("Hi"), **fields)

    assert_refused(call(REPEATS, True), "uniqueItems")
    for reply in call(REPEATS, False), call(TWICE, True):
        (made,) = reply.raise_for_status().json()["choices"][0]["message"]["tool_calls"]
        assert json.loads(made["function"]["arguments"]) == {"colours": ["red", "red"]}


def test_a_strict_tool_is_checked_when_the_model_chooses_it_and_in_other_dialects(server):
    schema = record(colours=REPEATS)
    tool = {"name": "paint", "strict": True, "parameters": schema}
    text = '<tool_call>{"name": "paint", "arguments": {"colours": ["red", "red"]}}</tool_call>'
    chat = {"messages": ask("Hi"), "structured_outputs": {"choice": [text]}}
    for path, fields in (
        (CHAT, {**chat, "tools": [{"function": tool}]}),
        ("/v1/messages", {**chat, "tools": [{**tool, "input_schema": schema}]}),
        ("/v1/responses", {**chat, "input": "Hi", "tools": [{**tool, "type": "function"}]}),
    ):
        assert_refused(post(server, path, **fields), "uniqueItems")


def chain(links, link):
    rules = {f"a{n}": link({"$ref": f"#/$defs/a{n + 1}"}) for n in range(links)}
    return {"$defs": {**rules, f"a{links}": RED}, "$ref": "#/$defs/a0"}


@pytest.mark.parametrize(
    ("model", "structured"),
    [
        ("paged", {"json": chain(5000, lambda inner: inner)}),
        ("paged", {"json": chain(5000, lambda inner: {"type": "array", "items": inner})}),
        ("paged", {"regex": "a?" * 400_000}),
        ("paged", {"grammar": "root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000}),
        ("batched", {"json": chain(20_000, lambda inner: inner)}),
        ("batched", {"regex": "(" * 50_000 + "a" + ")" * 50_000}),
        ("batched", {"grammar": "root ::= root"}),
        ("batched", {"grammar": "root ::= a\na ::= a a | [a-z ]"}),
    ],
)
def test_a_grammar_that_would_end_or_stall_a_worker_never_reaches_it(server, model, structured):
    worker = server.change("load", model)["pid"]
    reply = post(server, "/v1/completions", model, prompt="a", structured_outputs=structured)
    assert_refused(reply, "cannot be enforced")
    assert server.say(model) and server.models()[model]["pid"] == worker


def test_a_grammar_is_tried_for_a_model_that_came_without_a_tokenizer_ir(serve, home):
    folder = linked_copy(terse_decoder(), home / "model")
    for file in folder.glob("openvino_*tokenizer.*"):
        file.unlink()
    server = serve(config={"models": {"m": {"path": folder, "engine": "sequential"}}})
    assert json.loads(answer(server, RED, "m").json()["choices"][0]["message"]["content"]) == "red"


@pytest.mark.parametrize("model", ENGINES)
def test_ten_thousand_choices_can_be_offered(server, model):
    options = [f'{number * 7919:x} "née"' for number in range(10_000)]
    fields = {"prompt": "a", "structured_outputs": {"choice": options}}
    assert post(server, "/v1/completions", model, **fields).json()["choices"][0]["text"] in options


def test_the_batched_engine_goes_on_while_it_compiles_a_grammar(tiny_chat, monkeypatch):
    engine = BatchedEngine(Load(path=str(tiny_chat), engine="batched", device="CPU", kv_tokens=512))
    may_compile, compile_now = threading.Event(), GrammarCheck.__call__
    monkeypatch.setattr(
        GrammarCheck, "__call__", lambda *both: may_compile.wait(60) and compile_now(*both)
    )

    def next_to_finish():
        while True:
            for report in engine.step():
                if isinstance(report, Tokens) and report.finish:
                    return report.job

    for job, constraint in enumerate([Pattern("a+"), None]):
        sampling = Sampling(max_tokens=1 + 3 * job, stop_token_ids=(2,), constraint=constraint)
        assert not engine.submit(Generate(job=job, prompt=[50 + job], sampling=sampling))
    assert next_to_finish() == 1
    may_compile.set()
    assert next_to_finish() == 0
