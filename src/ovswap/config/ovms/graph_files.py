"""Read and write graph.pbtxt."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import json_format, text_format
from google.protobuf.message import Message

from ovswap.config.ovms.graph_schema import CALCULATORS, Calculator, field_names, new_message, pool
from ovswap.config.text_files import read_text
from ovswap.config.values import Value, suggestion, wrap
from ovswap.errors import ConfigError

GRAPH_FILE = "graph.pbtxt"

_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[\w.]+|\S""")
_SPACED_TYPE_URL = re.compile(r"(\[\s*type\.googleapis\.com)[ \t]*/[ \t]*")
_WINDOWS_PATH = re.compile(r"""(path\s*:\s*)(["'])([^"'\n]*\\[^"'\n]*)\2""")
_ALREADY_ESCAPED = re.compile(r"\\\\|\\[23][0-7]{2}\\2[0-7]{2}")  # Doubled, or UTF-8 in octal.

_LOOP_WIRING = """\
  input_stream: "LOOPBACK:loopback"
  output_stream: "LOOPBACK:loopback"
  input_stream_info: { tag_index: "LOOPBACK:0" back_edge: true }
  input_stream_handler {
    input_stream_handler: "SyncSetInputStreamHandler"
    options {
      [mediapipe.SyncSetInputStreamHandlerOptions.ext] { sync_set { tag_index: "LOOPBACK:0" } }
    }
  }
"""


@dataclass(frozen=True)
class Graph:
    calculator: Calculator
    options: Value


def read_graph(file: Path, warnings: list[str]) -> Graph:
    text = _SPACED_TYPE_URL.sub(r"\1/", read_text(file))
    text = _WINDOWS_PATH.sub(_with_escaped_backslashes, text)
    names = [node.calculator for node in _parse(text, "Outline", file).node]
    calculator = next((each for each in CALCULATORS if names == [each.name]), None)
    if not names:
        raise ConfigError(f"{file} has no node")
    if calculator is None:
        raise ConfigError(f"{file}: free-form graphs are not supported ({', '.join(names)})")
    message = new_message(calculator.options)
    if not any(each.Unpack(message) for each in _parse(text, "Graph", file).node[0].node_options):
        raise ConfigError(f"{file}: the node has no {calculator.options}")
    lines, known = _option_lines(text, calculator.options), field_names(calculator.options)
    for name in lines.keys() - known:
        warnings.append(f"{file}, line {lines[name]}, {name}: unknown key{suggestion(name, known)}")
    stated = json_format.MessageToDict(message, preserving_proto_field_name=True)
    options = {name: wrap(each, file, name, lines.get(name)) for name, each in stated.items()}
    return Graph(calculator, Value(options, file))


def graph_from_options(calculator: Calculator, options: Mapping[str, Any], origin: Path) -> Graph:
    """Checks the options as a file's would be."""
    message = _message(calculator, options)
    stated = json_format.MessageToDict(message, preserving_proto_field_name=True)
    return Graph(calculator, wrap(stated, origin))


def graph_text(graph: Graph) -> str:
    calculator = graph.calculator
    message = _message(calculator, graph.options.plain())
    options = text_format.MessageToString(message, as_utf8=True, indent=6)
    streams = (
        f'input_stream: "{calculator.stream.format("REQUEST")}:input"',
        f'output_stream: "{calculator.stream.format("RESPONSE")}:output"',
    )
    return (
        f"{streams[0]}\n{streams[1]}\n\nnode {{\n"
        f'  name: "{calculator.task_flag}"\n  calculator: "{calculator.name}"\n'
        f'  input_side_packet: "{calculator.side_packet}"\n  {streams[0]}\n  {streams[1]}\n'
        f"{_LOOP_WIRING if calculator.loops else ''}"
        f"  node_options: {{\n    [type.googleapis.com/mediapipe.{calculator.options}]: {{\n"
        f"{options}    }}\n  }}\n}}\n"
    )


def _message(calculator: Calculator, options: Mapping[str, Any]) -> Message:
    try:
        return json_format.ParseDict(dict(options), new_message(calculator.options))
    except json_format.ParseError as error:
        raise ConfigError(str(error).splitlines()[0].split(" at mediapipe.")[0]) from None


def _parse(text: str, message: str, file: Path) -> Any:
    try:
        return text_format.Parse(
            text,
            new_message(message),
            allow_unknown_extension=True,
            allow_unknown_field=True,
            descriptor_pool=pool(),
        )
    except text_format.ParseError as error:
        line = f", line {error.GetLine()}" if error.GetLine() else ""
        raise ConfigError(f"{file}{line}: {str(error).partition(' : ')[2] or error}") from None
    except RecursionError:
        raise ConfigError(f"{file} nests too deeply") from None


def _with_escaped_backslashes(match: re.Match[str]) -> str:
    """In a path, a lone backslash is a separator: nobody means C:\\new to hold a line break."""
    if _ALREADY_ESCAPED.search(match[3]):
        return match[0]
    return match[1] + match[2] + match[3].replace("\\", "\\\\") + match[2]


def _option_lines(text: str, options: str) -> dict[str, int]:
    """The line of each field directly inside the options; the parser keeps no positions."""
    tokens = [
        (token, number)
        for number, line in enumerate(text.split("\n"), start=1)
        for token in _TOKEN.findall(line)
        if not token.startswith("#")
    ]
    from_options = itertools.dropwhile(lambda each: not each[0].endswith(options), tokens)
    lines: dict[str, int] = {}
    depth = 0
    for (token, number), (following, _) in itertools.pairwise(from_options):
        depth += (token in "{<") - (token in "}>")
        if token in "}>" and depth == 0:
            break
        if depth == 1 and token.isidentifier() and following in ":{<":
            lines.setdefault(token, number)
    return lines
