r"""Keep accented letters intact on their way through xgrammar.

It prints a grammar and reads it again, writing é as \xe9 and then taking every hexadecimal digit
that follows as part of that escape. So "Née" would be enforced as "Nພ". Each function here rewrites
one kind of input so that no such character is directly followed by a digit or a letter up to f.
"""

import json
import re
from typing import Any

_ESCAPED = r"[\x00-\x06\x0e-\x1f\x7f-\xff]"
_RUN_ON = re.compile(rf"(?<={_ESCAPED})(?=[0-9A-Fa-f])")
_CHARACTER = r"\\(?:x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|.)|[^\\]"
_CLASS_ITEM = re.compile(rf"(?:{_CHARACTER})(?:-(?:{_CHARACTER}))?", re.DOTALL)
_CLASS = r"\[(\^?)((?:\\.|[^\\\]])*+)\]"
_IN_REGEX = re.compile(rf"\\.|{_CLASS}", re.DOTALL)
_IN_GRAMMAR = re.compile(rf'#[^\n]*|{_CLASS}|"((?:\\.|[^\\"])*+)"', re.DOTALL)
_REGEX_SIGN = re.compile(r"[\\^$.|?*+()\[\]{}]")


def safe_pieces(text: str) -> list[str]:
    return _RUN_ON.split(text)


def safe_regex(regex: str) -> str:
    return _IN_REGEX.sub(_safe_class, regex)


def safe_grammar(gbnf: str) -> str:
    def safe(match: re.Match[str]) -> str:
        if _RUN_ON.search(match[3] or ""):
            return "(" + " ".join(f'"{piece}"' for piece in safe_pieces(match[3])) + ")"
        return _safe_class(match)

    return _IN_GRAMMAR.sub(safe, gbnf)


def safe_schema(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(safe_schema, schema))
    if not isinstance(schema, dict):
        return schema
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list) and _RUN_ON.search(json.dumps(values, ensure_ascii=False)):
        return {"anyOf": list(map(_safe_constant, values))}
    safe = {
        key: each if key in ("const", "enum") else safe_schema(each) for key, each in schema.items()
    }
    if isinstance(pattern := schema.get("pattern"), str):
        safe["pattern"] = safe_regex(pattern)
    if isinstance(properties := schema.get("properties"), dict):
        safe["properties"] = {
            _safe_name(key): safe_schema(each) for key, each in properties.items()
        }
    if isinstance(required := schema.get("required"), list):
        safe["required"] = [_safe_name(str(key)) for key in required]
    return safe


def _safe_constant(value: Any) -> dict[str, Any]:
    """A pattern is taken a character at a time, and so is safe."""
    if isinstance(value, str):
        written = json.dumps(value, ensure_ascii=False)[1:-1]
        return {"type": "string", "pattern": _REGEX_SIGN.sub(r"\\\g<0>", written)}
    if isinstance(value, list):
        items = list(map(_safe_constant, value))
        return {"type": "array", "prefixItems": items, "items": False}
    if isinstance(value, dict):
        properties = {_safe_name(key): _safe_constant(each) for key, each in value.items()}
        return {"type": "object", "properties": properties, "required": list(properties)}
    return {"const": value}


def _safe_name(name: str) -> str:
    """A property's name goes into the grammar as it is, so quotes there end one string."""
    return '" "'.join(safe_pieces(name))


def _safe_class(match: re.Match[str]) -> str:
    """The order within a character class is free, so what is escaped goes last."""
    if not _RUN_ON.search(match[2] or ""):
        return match[0]
    items = [r"\-" if item == "-" else item for item in _CLASS_ITEM.findall(match[2])]
    items.sort(key=lambda item: bool(re.match(_ESCAPED, item[-1])))
    return f"[{match[1]}{''.join(items)}]"
