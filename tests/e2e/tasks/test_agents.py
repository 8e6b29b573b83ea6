import json
import re

import anthropic
import openai
import psutil
import pydantic
import pytest
from e2e.tasks.models import terse_decoder
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from support import templates
from support.faults import injected
from support.models import scratch_folder
from support.server import FREQUENT_KEEP_ALIVES, Server, ask

from ovswap.chat.replies.named_parsers import TOOL_PARSERS

SCHEMA = {
    "type": "object",
    "properties": {"port": {"enum": ["Oban", "Leith"]}},
    "required": ["port"],
    "additionalProperties": False,
}
TIDE = {"name": "tide", "description": "When is high tide?", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": TIDE}]
NAMED = {"type": "function", "function": {"name": "tide"}}
QUESTION = "When is high tide in Oban?"
FRANCE = "What is the capital of France?"


@pytest.fixture(scope="module")
def server(small):
    with scratch_folder() as home:
        models = {"plain": {"path": small}, "stateful": {"path": small, "engine": "stateful"}}
        for name in "hermes", "mistral", "thinking":
            (home / f"{name}.jinja").write_text(getattr(templates, name.upper()))
            models[name] = {"path": small, "chatTemplate": f"{name}.jinja"}
        with Server(home, config={"models": models}) as server:
            yield server


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        yield client


@pytest.mark.parametrize("model", ["plain", "stateful", "hermes", "mistral"])
def test_a_tool_round_trip(server, model):
    options = {"tools": TOOLS, "tool_choice": NAMED, "max_tokens": 80}
    (choice,) = server.chat(model, QUESTION, **options).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert re.fullmatch("[A-Za-z0-9]{9}", call.id)
    assert json.loads(call.function.arguments)["port"] in ("Oban", "Leith")
    chunks = [chunk.choices[0] for chunk in server.chat(model, QUESTION, stream=True, **options)]
    deltas = [delta for chunk in chunks for delta in chunk.delta.tool_calls or ()]
    assert (deltas[0].index, deltas[0].function.name, chunks[-1].finish_reason) == (
        0,
        "tide",
        "tool_calls",
    )
    assert "port" in json.loads("".join(delta.function.arguments for delta in deltas))

    call.id = "call_from_another_server"
    history = [
        *ask(QUESTION),
        choice.message,
        {"role": "tool", "tool_call_id": call.id, "content": "14:05"},
    ]
    longer = [*history[:-1], {**history[-1], "content": "14:05" + " word" * 7}]
    short, long = (
        server.openai.chat.completions.create(model=model, messages=each, tools=TOOLS, max_tokens=2)
        for each in (history, longer)
    )
    assert long.usage.prompt_tokens - short.usage.prompt_tokens == 7


@pytest.mark.parametrize("engine", ["paged", "batched"])
@pytest.mark.parametrize("weights", ["random", pytest.param("real", marks=pytest.mark.long)])
def test_every_syntax_can_be_enforced(serve, small, engine, weights):
    model = {"path": small if weights == "real" else terse_decoder(), "engine": engine}
    server = serve(config={"models": {"m": model}})
    for name in sorted(TOOL_PARSERS.keys() - {"none"}):
        server.write_config({"models": {"m": {**model, "toolParser": name}}})
        server.http.post("/v1/config/reload").raise_for_status()
        options = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 300}
        if weights == "random":  # They would never end their reasoning.
            options["reasoning_effort"] = "none"
        (choice,) = server.chat("m", QUESTION, tools=TOOLS, **options).choices
        assert choice.finish_reason == "tool_calls", (name, choice)
        (call,) = choice.message.tool_calls
        assert json.loads(call.function.arguments)["port"] in ("Oban", "Leith"), name
    assert server.log.count("loaded in") == 1


def test_two_calls_get_their_own_index_and_id(server):
    call = '<tool_call>{"name": "tide", "arguments": {"port": "Oban"}}</tool_call>'
    history = [*ask("Go."), {"role": "assistant", "content": call * 2}] * 4 + ask("Go.")
    chunks = server.openai.chat.completions.create(
        model="hermes", messages=history, tools=TOOLS, temperature=0, max_tokens=70, stream=True
    )
    starts = [d for chunk in chunks for d in chunk.choices[0].delta.tool_calls or () if d.id]
    assert [delta.index for delta in starts[:2]] == [0, 1]
    assert starts[0].id != starts[1].id


@pytest.mark.parametrize("model", ["plain", "stateful"])
def test_structured_output_and_a_schema_that_cannot_be_enforced(server, model):
    def reply(**wanted):
        return server.say(
            model, 'Repeat this exactly: {"port": "Oban"}', max_tokens=200, response_format=wanted
        )

    bystander = server.long_stream(model, 40)
    broken = {"name": "x", "schema": {"type": "string", "pattern": "(("}}
    with pytest.raises(openai.BadRequestError, match="schema"):
        reply(type="json_schema", json_schema=broken)
    assert list(bystander)[-1].choices[0].finish_reason == "length"
    assert json.loads(reply(type="json_schema", json_schema={"name": "x", "schema": SCHEMA}))[
        "port"
    ]
    assert isinstance(json.loads(reply(type="json_object")), dict)


def test_reasoning_that_is_cut_short_and_reasoning_turned_off(server):
    (choice,) = server.chat("thinking", FRANCE, max_tokens=4).choices
    assert (choice.finish_reason, choice.message.content) == ("length", "")
    assert choice.message.reasoning_content and "<think>" not in choice.message.reasoning_content
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    for options in {"reasoning_effort": "none"}, {"extra_body": off}:
        assert "Paris" in server.say("thinking", FRANCE, max_tokens=12, **options)


def test_langchain(server):
    class Harbour(pydantic.BaseModel):
        deep: bool

    @tool
    def tide(deep: bool) -> str:
        """When is high tide?"""
        return "14:05"

    chat = ChatOpenAI(
        base_url=f"{server.url}/v1", api_key="unused", model="hermes", temperature=0, max_tokens=60
    )
    assert isinstance(chat.with_structured_output(Harbour).invoke("Is Oban deep?"), Harbour)
    asked = chat.bind_tools([tide], tool_choice="tide").invoke(QUESTION)
    history = [HumanMessage(QUESTION), asked, tide.invoke(asked.tool_calls[0])]
    assert chat.invoke(history, max_tokens=4).content


def test_responses(server):
    options = {"temperature": 0, "max_output_tokens": 80}
    developer = [{"role": "developer", "content": "Be kind."}, *ask(FRANCE)]
    whole = server.openai.responses.create(
        model="plain", instructions="Be brief.", input=developer, **options
    )
    assert "Paris" in whole.output_text and whole.status == "completed"
    tools = [{"type": "web_search"}, {"type": "function", **TIDE}]
    named = {"tools": tools, "tool_choice": {"type": "function", "name": "tide"}}
    events = list(
        server.openai.responses.create(
            model="hermes", input=QUESTION, stream=True, **named, **options
        )
    )
    assert [event.sequence_number for event in events] == list(range(len(events)))
    (call,) = (event.item for event in events if event.type == "response.output_item.done")
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert events[-1].response.output == [call] and events[-1].response.usage.output_tokens
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "14:05"}
    history = [*ask(QUESTION), call, result]
    with server.openai.responses.stream(
        model="thinking", input=history, max_output_tokens=3, temperature=0
    ) as stream:
        last = list(stream)[-1].response
    assert (last.status, last.output[0].type) == ("incomplete", "reasoning")


def test_anthropic_messages(server, claude):
    greedy = {"extra_body": {"temperature": 0}}
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    billed = [{"type": "text", "text": "x-anthropic-billing-header: 123"}, *system]
    counted = claude.messages.count_tokens(model="plain", system="Be brief.", messages=ask(FRANCE))
    with claude.messages.stream(
        model="plain",
        system=billed,
        messages=ask(FRANCE),
        max_tokens=32_000,
        stop_sequences=["Paris"],
        **greedy,
    ) as stream:
        reply = stream.get_final_message()
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "Paris")
    assert reply.usage.input_tokens + reply.usage.cache_read_input_tokens == counted.input_tokens

    tools = {"tools": [{"name": "tide", "input_schema": SCHEMA}], "max_tokens": 80, **greedy}
    choice = {"type": "tool", "name": "tide"}
    whole = claude.messages.create(
        model="hermes", messages=ask(QUESTION), tool_choice=choice, **tools
    )
    with claude.messages.stream(
        model="hermes", messages=ask(QUESTION), tool_choice=choice, **tools
    ) as stream:
        for reply in whole, stream.get_final_message():
            assert reply.stop_reason == "tool_use" and reply.content[0].input["port"]
    result = [{"type": "tool_result", "tool_use_id": whole.content[0].id, "content": "14:05"}]
    history = [*ask(QUESTION), {"role": "assistant", "content": whole.content}, *ask(result)]
    thinking = {"thinking": {"type": "adaptive"}, "max_tokens": 3, **greedy}
    last = claude.messages.create(model="thinking", messages=history, **thinking)
    assert (last.content[0].type, last.stop_reason) == ("thinking", "max_tokens")
    with pytest.raises(anthropic.NotFoundError) as refusal:
        claude.messages.count_tokens(model="claude", messages=ask("Hi"))
    assert refusal.value.body["error"]["type"] == "not_found_error"


def test_streams_stay_alive_with_real_events_while_a_model_is_silent(serve, home, tiny_chat):
    config = {"models": {"m": {"path": tiny_chat}}}
    server = serve(config=config, environment=injected(home, FREQUENT_KEEP_ALIVES))
    worker = psutil.Process(server.change("load", "m")["pid"])
    body = {"model": "m", "input": "Hi", "max_output_tokens": 2, "temperature": 0, "stream": True}
    worker.suspend()
    try:
        with server.http.stream("POST", "/v1/responses", json=body) as reply:
            lines = (line for line in reply.iter_lines() if line.startswith("event:"))
            assert [next(lines), next(lines)] == [
                "event: response.created",
                "event: response.in_progress",
            ]
            worker.resume()
            assert "event: response.output_text.delta" in list(lines)
    finally:
        worker.resume()


def test_tokenize(server):
    body = {
        "model": "plain",
        "text": ["Hi", "Hi Hi Hi"],
        "max_length": 2,
        "pad_to_max_length": True,
    }
    short, long = server.http.post("/v1/tokenize", json=body).json()["tokens"]
    assert (len(short), len(long), short[0], short[1]) == (2, 2, long[0], 2)
