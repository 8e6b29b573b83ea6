"""Parse YAML into `Value`s."""

import contextlib
import math
import warnings
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from ovswap.config.values import Scalar, Value
from ovswap.errors import ConfigError

MAX_VALUES = 200_000
MAX_DEPTH = 64


def parse_yaml(text: str, file: Path) -> Value:
    try:
        with warnings.catch_warnings(action="ignore"):  # Redefining an anchor is legal.
            documents = list(YAML(typ="safe", pure=True).compose_all(text))
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = error.problem or error.context
        if "'\\t'" in problem:
            problem = "YAML is indented with spaces, not tabs"
        elif "escape" in problem or "hexdecimal" in problem:
            problem += "; put a path with backslashes in single quotes"
        raise ConfigError(f"{file}, line {mark.line + 1}: {problem}") from None
    except (YAMLError, RecursionError, ValueError, AssertionError) as error:
        raise ConfigError(f"{file} is not YAML: {str(error).splitlines()[0]}") from None
    nonempty = [document for document in documents if document.value]
    if len(nonempty) > 1:
        line = nonempty[1].start_mark.line + 1
        raise ConfigError(f"{file}, line {line}: a second document; remove the '---' above it")
    return _Builder(file).build(nonempty[0], "", 1, 0) if nonempty else Value(None, file)


class _Builder:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._count = 0

    def build(self, node: Node, key: str, line: int, depth: int) -> Value:
        self._count += 1
        if self._count > MAX_VALUES or depth > MAX_DEPTH:
            raise ConfigError(
                f"{self._file}, line {line}: with its aliases written out, the file has more "
                f"than {MAX_VALUES:,} values or {MAX_DEPTH} levels"
            )
        if isinstance(node, MappingNode):
            return Value(self._entries(node, key, depth), self._file, key, line)
        if isinstance(node, SequenceNode):
            elements = [
                self.build(element, f"{key}[{index}]", element.start_mark.line + 1, depth + 1)
                for index, element in enumerate(node.value)
            ]
            return Value(elements, self._file, key, line)
        return Value(_scalar(node), self._file, key, line, spelling=node.value)

    def _entries(self, node: MappingNode, key: str, depth: int) -> dict[str, Value]:
        inherited: dict[str, Value] = {}
        own: dict[str, Value] = {}
        for name_node, child in node.value:
            line = name_node.start_mark.line + 1
            if not isinstance(name_node, ScalarNode):
                raise ConfigError(f"{self._file}, line {line}: a key must be plain text")
            name = name_node.value
            if str(name_node.tag).endswith(":merge"):
                for parent in child.value if isinstance(child, SequenceNode) else [child]:
                    inherited = self.build(parent, key, line, depth + 1).entries() | inherited
                continue
            value = self.build(child, f"{key}.{name}" if key else name, line, depth + 1)
            if name in own:
                raise value.error(f"already set on line {own[name].line}")
            own[name] = value
        return inherited | own


def _scalar(node: Node) -> Scalar:
    text: str = node.value
    with contextlib.suppress(ValueError):
        match str(node.tag).rpartition(":")[2]:
            case "null":
                return None
            case "bool":
                return text.lower() == "true"
            case "int":
                return int(text, 0)
            case "float" if math.isfinite(float(text)):
                return float(text)
    return text
