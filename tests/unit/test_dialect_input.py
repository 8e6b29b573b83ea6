"""Whatever a request holds either reaches its conversation or is refused by name."""

import json
import typing

import pytest
from anthropic.types.beta import BetaContentBlockParam
from openai.types.responses import ResponseInputItemParam
from typing_extensions import get_type_hints, is_typeddict

from ovswap.api.anthropic.input import MessagesRequest
from ovswap.api.openai.images import ImageRequest
from ovswap.api.openai.responses_input import ResponsesRequest
from ovswap.errors import BadRequest
from ovswap.inference.requests.conversation import Conversation
from ovswap.inference.requests.validation import validate

HI = {"role": "user", "content": "Hi"}
TIDE = {"type": "function", "name": "tide", "parameters": {"type": "object"}}
MARK = "Oban"


def responses(*items, defaults=None, **fields):
    body = {"model": "m", "input": [HI, *items], **fields}
    request = validate(ResponsesRequest, body, defaults)
    return request.conversation(request.items, defaults)


def messages(*blocks, role="user", **fields):
    turns = [HI, {"role": role, "content": list(blocks)}] if blocks else [HI]
    return validate(MessagesRequest, {"model": "m", "messages": turns, **fields}).conversation({})


def outline(chat):
    """Each message after the first: its role, its texts or their kinds, and its calls."""
    return [
        (
            each.role,
            *(getattr(part, "text", part.type) for part in each.parts),
            *(
                (call.function.name, json.loads(call.function.arguments))
                for call in each.tool_calls
            ),
        )
        for each in chat.messages[1:]
    ]


def type_names(union):
    hints = map(get_type_hints, filter(is_typeddict, typing.get_args(union)))
    literals = (each["type"] for each in hints if typing.get_origin(each["type"]) is typing.Literal)
    names = sorted({name for literal in literals for name in typing.get_args(literal)})
    assert len(names) > 20
    return names


def test_tools_that_come_in_an_item_are_offered():
    group = {"type": "namespace", "name": "sea", "tools": [TIDE]}
    chat = responses(
        {"type": "additional_tools", "role": "developer", "tools": [TIDE]},
        {"type": "tool_search_call", "call_id": "1", "arguments": {"query": "tides"}},
        {"type": "tool_search_output", "call_id": "1", "tools": [group]},
    )
    assert [tool.function.name for tool in chat.tools] == ["tide", "sea__tide"]
    assert outline(chat) == [
        ("assistant", ("tool_search", {"query": "tides"})),
        ("tool", "Tools found: sea"),
    ]


def test_the_calls_of_openais_built_in_tools_stay_in_the_history():
    action, screen = {"commands": ["ls"]}, {"type": "computer_screenshot", "image_url": "data:,AA"}
    chat = responses(
        {"type": "shell_call", "call_id": "1", "action": action, "status": "completed"},
        {"type": "shell_call_output", "call_id": "1", "output": [{"stdout": "a.txt"}]},
        {"type": "computer_call_output", "call_id": "2", "output": screen},
        {"type": "apply_patch_call_output", "call_id": "3", "status": "failed", "output": "No."},
        {"type": "mcp_call", "id": "4", "name": "tide", "arguments": "{}", "output": "14:05"},
    )
    assert outline(chat) == [
        ("assistant", ("shell", {"action": action})),
        ("tool", '{"stdout": "a.txt"}'),
        ("tool", "image_url"),
        ("tool", "The tool failed:\nNo."),
        ("assistant", ("tide", {})),
        ("tool", '{"output": "14:05"}'),
    ]
    assert chat.messages[-1].tool_call_id == chat.messages[-2].tool_calls[0].id == "4"


@pytest.mark.parametrize("kind", [*type_names(ResponseInputItemParam), "from_the_future"])
def test_no_type_of_item_is_skipped(kind):
    said = {"content": MARK, "name": MARK, "output": MARK, "tools": [{**TIDE, "name": MARK}]}
    try:
        assert MARK in responses({"type": kind, **said}).model_dump_json()
    except BadRequest as refusal:
        assert kind in str(refusal)


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ({"id": "msg_1"}, "'item_reference' cannot be read"),
        ({"type": "compaction", "encrypted_content": "AA"}, "'compaction' cannot be read"),
        ({"role": "user", "content": [{"type": "input_smell"}]}, "'input_smell' cannot be read"),
    ],
)
def test_an_item_that_cannot_be_read_is_refused(item, cause):
    with pytest.raises(BadRequest, match=cause):
        responses(item)


def test_uploaded_and_moving_pictures_count_as_what_a_model_cannot_read():
    parts = [{"type": "input_image", "file_id": "1"}, {"type": "input_video", "file_id": "2"}]
    assert outline(responses({"role": "user", "content": parts})) == [("user", "file", "video_url")]
    uploaded = {"type": "image", "source": {"type": "file", "file_id": "1"}}
    assert outline(messages(uploaded, {"type": "container_upload"})) == [("user", "file", "file")]


@pytest.mark.parametrize(
    "kind", sorted({*type_names(BetaContentBlockParam), "new"} - {"redacted_thinking", "fallback"})
)
def test_no_type_of_block_is_skipped(kind):
    said = dict.fromkeys((kind, "name", "content"), MARK)  # Text and thinking name their fields.
    try:
        chat = messages({"type": kind, **said}, role="assistant")
        assert MARK in chat.model_dump_json() or outline(chat) == [("assistant", "file")]
    except BadRequest as refusal:
        assert kind in str(refusal)


def test_the_calls_of_anthropics_built_in_tools_keep_their_place_in_a_turn():
    found = {"type": "web_search_result", "title": "Tides", "encrypted_content": "AA"}
    chat = messages(
        {"type": "server_tool_use", "id": "1", "name": "web_search", "input": {"query": MARK}},
        {"type": "web_search_tool_result", "tool_use_id": "1", "content": [found]},
        {"type": "text", "text": "At noon."},
        role="assistant",
    )
    assert outline(chat) == [
        ("assistant", ("web_search", {"query": MARK})),
        ("tool", '{"type": "web_search_result", "title": "Tides"}'),
        ("assistant", "At noon."),
    ]


def test_a_document_keeps_its_title_and_only_the_billing_line_is_left_out():
    source = {"type": "text", "data": "High at noon."}
    chat = messages(
        {"type": "document", "title": "Tides", "context": "Old.", "source": source},
        {"type": "search_result", "title": "Winds", "source": "a.org", "content": "West."},
    )
    assert outline(chat) == [("user", "Tides", "Old.", "High at noon.", "Winds", "a.org", "West.")]
    billed = messages(system="x-anthropic-billing-header: 1\nBe brief.")
    assert [part.text for part in billed.messages[0].parts] == ["Be brief."]


def test_anthropics_effort_reaches_the_template_only_with_thinking():
    low = {"output_config": {"effort": "low"}}
    thinking = messages(thinking={"type": "adaptive"}, **low)
    assert thinking.thinking_variables == {"enable_thinking": True, "reasoning_effort": "low"}
    assert messages(**low).thinking_variables == {"enable_thinking": False}


@pytest.mark.parametrize("dialect", [responses, messages])
@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"json": {"type": "integer"}}},
        {"guided_choice": ["yes", "no"]},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "null"}}}},
        {"seed": 1, "min_p": 0.2, "repeat_penalty": 1.1, "stop": ["."], "max_tokens": 3},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_field_means_in_each_dialect_what_it_does_in_a_chat(dialect, fields):
    ours, chat = dialect(**fields), validate(Conversation, {"messages": [HI], **fields})
    assert ours.constraint() == chat.constraint()
    for name in "seed", "min_p", "repetition_penalty", "repeat_last_n", "stop", "max_tokens":
        assert getattr(ours, name) == getattr(chat, name)


def test_a_tool_is_strict_in_each_dialect_without_a_change_to_the_prompt():
    tool = {"name": "tide", "input_schema": TIDE["parameters"], "strict": True}
    for chat in responses(tools=[{**TIDE, "strict": True}]), messages(tools=[tool]):
        assert chat.strict_tools == {"tide": TIDE["parameters"]}
        assert "strict" not in chat.tools[0].model_dump_json()


@pytest.mark.parametrize(
    ("shape", "fields", "named"),
    [
        (ResponsesRequest, {"input": "Hi", "n": 2}, "n"),
        (MessagesRequest, {"messages": [HI], "n": 2}, "n"),
        (Conversation, {"messages": [HI], "echo": True}, "echo"),
        (Conversation, {"messages": [{**HI, "images": ["AA"]}]}, "images"),
        (Conversation, {"messages": [{"role": "assistant", "audio": {"id": "1"}}]}, "audio"),
        (ImageRequest, {"prompt": "a cat", "stream": True}, "stream"),
        (ImageRequest, {"prompt": "a cat", "background": "transparent"}, "background"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused(shape, fields, named):
    with pytest.raises(BadRequest, match=f"^{named} is not supported"):
        validate(shape, {"model": "m", **fields})


def test_logprobs_are_given_or_refused():
    assert validate(Conversation, {"messages": [HI], "top_logprobs": 2}).logprobs
    with pytest.raises(BadRequest, match="logprobs is not supported"):
        responses(include=["message.output_text.logprobs"])


def test_a_deeply_nested_call_is_shown_or_refused():
    action = json.loads("[" * 300 + "]" * 300)
    assert outline(responses({"type": "shell_call", "call_id": "1", "action": action}))
    result = {"type": "tool_result", "content": [{"type": "browser_state", "tabs": action}]}
    assert outline(messages(result))
