"""What agents and frameworks send, beyond the plainest form of each dialect."""

import json
import re

import anthropic
import openai
import pytest
from llama_index.embeddings.openai import OpenAIEmbedding
from support.server import ask, eventually

FRANCE = "What is the capital of France?"
SCHEMA = {
    "type": "object",
    "properties": {"port": {"enum": ["Oban", "Leith"]}},
    "required": ["port"],
    "additionalProperties": False,
}
AS_PORT = {"type": "json_schema", "json_schema": {"name": "port", "schema": SCHEMA}}
TIDE, WIND = ({"name": name, "parameters": SCHEMA} for name in ("tide", "wind"))
TOOLS = [{"type": "function", "function": each} for each in (TIDE, WIND)]
CALL = {
    "id": "1",
    "type": "function",
    "function": {"name": "tide", "arguments": '{"port": "Oban"}'},
}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
GREEDY = {"extra_body": {"temperature": 0}}


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        yield client


def chat(server, model, messages, **options):
    options = {"max_tokens": 60, "temperature": 0, **options}
    return server.openai.chat.completions.create(model=model, messages=messages, **options)


def after_examples(**turn):
    """The small model does as its earlier turns did."""
    return [*ask("Go."), {"role": "assistant", **turn}] * 5 + ask("Go.")


@pytest.fixture
def last_prompt(server):
    return lambda: server.activity()[0]["prompt"]


def test_what_a_model_cannot_read_is_noted_in_the_history_and_refused_when_new(claude, last_prompt):
    document = {"type": "document", "source": {"type": "base64", "data": "AA"}}
    use = {"type": "tool_use", "id": "1", "name": "read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [PICTURE], "is_error": True}
    history = [*ask([PICTURE, document]), {"role": "assistant", "content": [use]}, *ask([result])]
    claude.messages.create(model="plain", messages=history, max_tokens=1)
    assert re.findall(r"cannot read it: (\w+)", last_prompt()) == ["images", "files", "images"]
    assert "The tool failed:" in last_prompt()
    with pytest.raises(anthropic.BadRequestError, match="cannot read images"):
        claude.messages.create(model="plain", messages=ask([PICTURE]), max_tokens=1)


def test_a_long_prompt_is_refused_in_the_words_that_agents_compact_on(server, claude):
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 255"):
        claude.messages.create(model="short", messages=ask("a b " * 200), max_tokens=1)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 256 tokens"):
        server.say("short", "a b " * 200)


def test_max_tokens_is_a_ceiling_and_a_configured_default_yields_to_it(server):
    endless = {"extra_body": {"ignore_eos": True}}
    assert server.chat("short", "a b " * 100, max_tokens=32000, **endless).usage.total_tokens == 256
    assert server.chat("short", max_tokens=None, **endless).usage.completion_tokens == 3


def test_a_last_turn_of_the_assistants_is_continued(server, claude):
    history = [*ask("Count."), {"role": "assistant", "content": "One, two, three,"}]
    reply = claude.messages.create(model="thinking", messages=history, max_tokens=2, **GREEDY)
    assert [block.text for block in reply.content] == [" four,"]
    continued = {"max_tokens": 2, "extra_body": {"continue_final_message": True}}
    for model in "plain", "thinking":
        assert chat(server, model, history, **continued).choices[0].message.content == " four,"


@pytest.mark.parametrize("model", ["own", pytest.param("own-batched", marks=pytest.mark.long)])
def test_with_tools_and_a_schema_the_model_may_call_or_answer(server, model):
    both = {"tools": TOOLS, "response_format": AS_PORT, "reasoning_effort": "none"}
    called = chat(server, model, after_examples(tool_calls=[CALL]), **both).choices[0].message
    assert json.loads(called.tool_calls[0].function.arguments) == {"port": "Oban"}
    answered = chat(server, model, after_examples(content='{"port": "Leith"}'), **both)
    assert json.loads(answered.choices[0].message.content) == {"port": "Leith"}


@pytest.mark.parametrize("model", ["own", "own-batched"])
def test_a_schema_waits_for_reasoning_that_the_model_opens_and_a_budget_ends_it(server, model):
    history = after_examples(reasoning_content="Let me look at the map first.", content="Oban")
    for budget, reasoning in (-1, "Let me look at the map first."), (6, "Let me look"):
        options = {"response_format": AS_PORT, "extra_body": {"thinking_token_budget": budget}}
        (choice,) = chat(server, model, history, **options).choices
        assert choice.message.reasoning_content == reasoning
        assert json.loads(choice.message.content)["port"] and choice.finish_reason == "stop"


def test_messages_think_only_when_asked_and_within_their_budget(claude):
    request = {"model": "thinking", "messages": ask(FRANCE), "max_tokens": 16, **GREEDY}
    assert [block.type for block in claude.messages.create(**request).content] == ["text"]
    with claude.messages.stream(**request, thinking={"type": "enabled", "budget_tokens": 3}) as s:
        thought, *_ = s.get_final_message().content
    assert thought.type == "thinking" and 0 < len(thought.thinking.split()) <= 3


def test_a_schema_beside_json_object_is_enforced_however_the_model_likes_new_lines(server):
    (new_line,) = server.http.post("/tokenize", json={"model": "plain", "content": "\n"}).json()[
        "tokens"
    ]
    wanted = {"response_format": {"type": "json_object", "schema": SCHEMA}}
    (choice,) = chat(server, "plain", ask("Hi"), logit_bias={new_line: 100}, **wanted).choices
    assert json.loads(choice.message.content)["port"] and choice.finish_reason == "stop"


def test_a_refusal_allowed_tools_and_one_call_at_a_time(server, last_prompt):
    refused = {"role": "assistant", "content": [{"type": "refusal", "refusal": "I will not."}]}
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    reply = chat(
        server, "plain", [*ask("Hi"), refused, *ask("Go.")], tools=TOOLS, tool_choice=subset
    )
    assert reply.choices[0].message.tool_calls[0].function.name == "wind"
    assert "I will not." in last_prompt()
    twice = after_examples(tool_calls=[CALL, CALL])
    for several in True, False:
        options = {"tools": TOOLS, "parallel_tool_calls": several, "max_tokens": 90}
        (choice,) = chat(server, "own", twice, **options).choices
        assert (len(choice.message.tool_calls), choice.finish_reason) == (1 + several, "tool_calls")


def test_responses_keep_namespaces_and_custom_tools(server, last_prompt):
    group = {"type": "namespace", "name": "mcp__sea", "tools": [{"type": "function", **TIDE}]}
    request = {"model": "own", "temperature": 0, "max_output_tokens": 80}
    request |= {"reasoning": {"effort": "none"}}
    request |= {"tool_choice": "required", "parallel_tool_calls": False}
    (call,) = server.openai.responses.create(input="Go.", tools=[group], **request).output
    assert (call.namespace, call.name) == ("mcp__sea", "tide")

    patch = {"type": "custom_tool_call", "call_id": "1", "name": "patch", "input": "a line"}
    result = {"type": "custom_tool_call_output", "call_id": "1", "output": "done"}
    history = [*ask("Go."), call, *[*ask("Go."), patch, result] * 4, *ask("Go.")]
    tools = [{"type": "custom", "name": "patch"}]
    events = server.openai.responses.create(input=history, tools=tools, stream=True, **request)
    (item,) = (each.item for each in events if each.type == "response.output_item.done")
    assert (item.type, item.input) == ("custom_tool_call", "a line")
    assert "mcp__sea__tide" in last_prompt()


def test_a_call_that_is_cut_short_is_not_called_complete(server):
    code = {"type": "string", "pattern": "^(ab){200}$"}
    parameters = {"type": "object", "properties": {"code": code}, "required": ["code"]}
    events = server.openai.responses.create(
        model="own",
        input="Go.",
        tools=[{"type": "function", "name": "run", "parameters": parameters}],
        tool_choice="required",
        reasoning={"effort": "none"},
        temperature=0,
        max_output_tokens=90,
        stream=True,
    )
    call, *_ = (each.item for each in events if each.type == "response.output_item.done")
    assert (call.type, call.status) == ("function_call", "incomplete")


@pytest.mark.parametrize(
    ("path", "field", "harmless", "harmful"),
    [
        ("/v1/chat/completions", "typical_p", 1, 0.5),
        ("/v1/chat/completions", "modalities", ["text"], ["text", "audio"]),
        ("/v1/chat/completions", "functions", [], [TIDE]),
        ("/completion", "dry_multiplier", 0, 0.8),
        ("/v1/responses", "conversation", None, "conv_1"),
        ("/v1/messages", "mcp_servers", [], [{"name": "x"}]),
    ],
)
def test_a_field_that_would_change_the_answer_is_refused(server, path, field, harmless, harmful):
    body = {"model": "plain", "messages": ask("Hi"), "prompt": "Hi" * (path == "/completion")}
    body |= {"input": "Hi", "max_tokens": 1, "max_output_tokens": 1, "new_in_this_release": 1}
    assert server.http.post(path, json={**body, field: harmless}).status_code == 200
    refusal = server.http.post(path, json={**body, field: harmful})
    assert refusal.status_code == 400 and f"{field} is not supported" in refusal.text


def test_llamaindexs_long_chunks_get_the_setting_to_change(server):
    place = {"api_base": f"{server.url}/v1", "api_key": "unused", "max_retries": 0}
    with pytest.raises(openai.BadRequestError, match="set truncate to true"):
        OpenAIEmbedding(model_name="embed", **place).get_text_embedding("river " * 1000)
    cutting = OpenAIEmbedding(
        model_name="embed", additional_kwargs={"extra_body": {"truncate": True}}, **place
    )
    assert len(cutting.get_text_embedding("river " * 1000)) == 384


def test_an_id_links_the_reply_the_log_and_the_activity(server):
    body = {"model": "plain", "messages": ask("Trace me."), "max_tokens": 4}
    with server.long_stream("plain") as other:
        next(other)
        reply = server.http.post("/v1/chat/completions", json=body, headers={"X-Request-Id": "t-1"})
    assert reply.headers["x-request-id"] == "t-1"
    eventually(lambda: "[t-1]" in server.log)
    requests = server.activity()
    (record,) = (each for each in requests if each["request_id"] == "t-1")
    assert 0 < record["shared_seconds"] < record["total_seconds"]
    for path in "/absent", "/api/tags":
        own = server.http.get(path, headers={"X-Request-Id": "a b"}).headers["x-request-id"]
        assert re.fullmatch("req_[0-9a-f]{16}", own)


def test_messages_with_no_tokens_only_fill_the_cache(claude):
    request = {"model": "plain", "messages": ask("The ferry leaves at nine. " * 20)}
    warmed = claude.messages.create(**request, max_tokens=0)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    again = claude.messages.create(**request, max_tokens=1).usage
    assert again.cache_read_input_tokens > 100 > 32 > again.input_tokens


def test_responses_are_held_to_structured_outputs_and_see_tools_from_an_item(server, last_prompt):
    later = {
        "type": "additional_tools",
        "role": "developer",
        "tools": [{"type": "function", **TIDE}],
    }
    request = {"model": "plain", "max_output_tokens": 9}
    choice = {"structured_outputs": {"choice": ["Leith"]}}
    assert (
        server.openai.responses.create(input="Hi", extra_body=choice, **request).output_text
        == "Leith"
    )
    server.openai.responses.create(input=[later, *ask("Hi")], **request)
    assert "tide" in last_prompt() and "Oban" in last_prompt()


def test_the_listing_has_the_context_where_llama_cpps_and_anthropics_clients_look(server, claude):
    listed = {each.id: each for each in server.openai.models.list()}
    assert listed["short"].meta.items() >= {"n_ctx": 256, "n_ctx_train": 256}.items()
    assert listed["capped"].meta.items() >= {"n_ctx": 512, "n_ctx_train": 8192}.items()
    assert claude.models.retrieve("capped").max_input_tokens == 512
