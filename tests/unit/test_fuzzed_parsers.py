"""Whatever a parser is given, it returns a result or a mistake of the expected kind."""

import json
import shlex
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fuzzing import SCALE

from ovswap.chat.replies.delimiters import filled
from ovswap.chat.replies.events import Arguments, CallStart
from ovswap.chat.replies.named_parsers import TOOL_PARSERS
from ovswap.chat.replies.parser import ReplyFormat, ReplyParser
from ovswap.config.command_lines import split_command
from ovswap.config.formats import read_config
from ovswap.errors import ConfigError
from ovswap.protocol.byte_strings import join_strings, split_strings

VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=4)
    | st.builds(dict, b64=st.text("QUJD=é", max_size=8)),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["x", "in_FP32"]), inner)
    ),
    max_leaves=8,
)


@given(st.lists(st.binary()), st.binary(min_size=1, max_size=3))
def test_strings_come_back_as_they_went_and_a_remainder_is_refused(strings, rest):
    assert split_strings(join_strings(strings), len(strings)) == strings
    with pytest.raises(ValueError, match="4-byte"):
        split_strings(join_strings(strings) + rest, len(strings) + 1)


@settings(max_examples=300 * SCALE)
@given(st.lists(st.text("a é\t\\\"'$`;", max_size=6), min_size=1), st.text("a \n\\\"'#"))
def test_commands_split_as_each_system_joins_them(words, noise):
    assert split_command(shlex.join(["x", *words]), windows=False) == ["x", *words]
    assert split_command(subprocess.list2cmdline([*words, "x"]), windows=True) == [*words, "x"]
    for windows in True, False:
        assert sum(map(len, split_command(noise, windows=windows))) <= len(noise)


SCRAPS = ["${a}", "${b}", "${PORT}", "${MODEL_ID}", "${env.PATH}", "${", "}", " ", "x", "\n#"]
SCRAPS += ["ovms ", "--model_path ", "--shape ", "sh -c ", '"', "\0", "http://[", "{", "1"]
TEXTS = st.lists(st.sampled_from(SCRAPS), max_size=7).map("".join)
KEYS = st.sampled_from(["cmd", "proxy", "path", "ttl", "env", "aliases", "macros", "shape", "${a}"])


def test_macros_give_a_config_or_a_located_mistake(tmp_path):
    accepted = []

    @settings(max_examples=400 * SCALE)
    @given(
        st.dictionaries(st.sampled_from("ab"), TEXTS | VALUES),
        TEXTS,
        st.dictionaries(KEYS, TEXTS | VALUES),
    )
    def check(macros, command, entry):
        document = {"macros": macros, "models": {"m": {"cmd": command, **entry}}}
        (tmp_path / "config.yaml").write_text(json.dumps(document))
        try:
            assert [model.name for model in read_config(tmp_path / "config.yaml").models] == ["m"]
            accepted.append(document)
        except ConfigError as error:
            assert "config.yaml" in str(error)

    check()
    assert len(accepted) >= 10


def arguments_found(name, text):
    tools = {"f": {"properties": {"a": {}}}}
    calls = []
    for event in ReplyParser(ReplyFormat(calls=TOOL_PARSERS[name], tools=tools)).push(
        text, last=True
    ):
        if isinstance(event, CallStart):
            calls.append(b"")
        elif isinstance(event, Arguments):
            calls[-1] += event.text.encode()
    return list(map(json.loads, calls))


@pytest.mark.parametrize("name", [name for name in TOOL_PARSERS if name != "none"])
@settings(max_examples=100 * SCALE)
@given(st.data())
def test_whatever_is_taken_for_a_tool_call_has_json_arguments(name, data):
    syntax = data.draw(st.sampled_from(TOOL_PARSERS[name]))
    opening = syntax.opening + filled(syntax.head, "f", 0)
    closing = filled(syntax.tail, "f", 0) + syntax.closing
    before_value, after_value = syntax.write([("f", {"a": "VALUE"})]).split("VALUE")
    scraps = [opening, closing, before_value.removeprefix(opening), after_value]
    scraps += [*"{}a:,1\\", "[" * 2000, '"a"', "9" * 5000, "NaN", '"\\ud800"']
    text = opening + "".join(data.draw(st.lists(st.sampled_from(scraps), max_size=9))) + closing
    assert all(isinstance(arguments, dict) for arguments in arguments_found(name, text))
    # That also holds if no call is ever found, so a good call must be found before the same text.
    first, *rest = arguments_found(name, syntax.write([("f", {"a": "good"})]) + text)
    assert first == {"a": "good"} and all(isinstance(arguments, dict) for arguments in rest)
