"""The syntaxes that a config can name. They also serve a template that never writes a call."""

from collections.abc import Mapping
from typing import TypeVar

from msgspec.structs import replace

from ovswap.chat.replies.delimiters import ID, NAME
from ovswap.chat.replies.syntaxes import CallSyntax, LiteralPairs, ReasoningSyntax, TaggedPairs
from ovswap.errors import ModelUnavailable

T = TypeVar("T")

_OBJECT = f'{{"name": "{NAME}", "arguments": '
_LIST = CallSyntax(opening="[", head=_OBJECT, tail="}", separator=", ", closing="]")
_LLAMA = CallSyntax(head=f'{{"name": "{NAME}", "parameters": ', tail="}", separator="; ")
_PARAMETER = (">\n", "\n</parameter>\n")
_PARAM = ('">', "</param>")

HERMES = CallSyntax(head=f"<tool_call>\n{_OBJECT}", tail="}\n</tool_call>", separator="\n")
HARMONY = CallSyntax(
    head=f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>",
    separator=None,
    in_channels=True,
)
THINK = ReasoningSyntax("<think>", "</think>")

TOOL_PARSERS: dict[str, tuple[CallSyntax, ...]] = {
    "hermes3": (HERMES,),
    "llama3": (_LLAMA, replace(_LLAMA, opening="<|python_tag|>")),
    "mistral": (replace(_LIST, opening="[TOOL_CALLS]["),),
    "devstral": (
        CallSyntax(head=f"[TOOL_CALLS]{NAME}[ARGS]"),
        CallSyntax(head=f"[TOOL_CALLS]{NAME}[CALL_ID]{ID}[ARGS]"),
    ),
    "phi4": (
        replace(_LIST, opening="functools["),
        replace(_LIST, opening="<|tool_call|>[", closing="]<|/tool_call|>"),
    ),
    "granite": (replace(_LIST, opening="<|tool_call|>["),),
    "qwen3coder": (
        CallSyntax(
            head=f"<tool_call>\n<function={NAME}>\n",
            tail="</function>\n</tool_call>",
            separator="\n",
            pairs=TaggedPairs(
                before_key="<parameter=", around_string=_PARAMETER, around_other=_PARAMETER
            ),
        ),
    ),
    "minicpm5": (
        CallSyntax(
            head=f'<function name="{NAME}">',
            tail="</function>",
            separator="\n",
            pairs=TaggedPairs(
                before_key='<param name="',
                around_string=_PARAM,
                around_other=_PARAM,
                cdata=("<![CDATA[", "]]>"),
            ),
        ),
    ),
    "lfm2": (
        CallSyntax(
            opening="<|tool_call_start|>[",
            head=f"{NAME}(",
            tail=")",
            separator=", ",
            closing="]<|tool_call_end|>",
            pairs=LiteralPairs(after_key="=", separator=", ", quote='"'),
        ),
    ),
    "gemma4": (
        CallSyntax(
            head=f"<|tool_call>call:{NAME}{{",
            tail="}<tool_call|>",
            pairs=LiteralPairs(after_key=":", separator=",", quote='<|"|>', is_raw=True),
        ),
    ),
    "gptoss": (HARMONY,),
    "none": (),
}
"""The first of a parser's syntaxes is the one that is enforced; all of them are read."""

REASONING_PARSERS: dict[str, ReasoningSyntax | None] = {
    "qwen3": THINK,
    "lfm2": THINK,
    "minicpm5": THINK,
    "gemma4": ReasoningSyntax("<|channel>thought", "<channel|>"),
    "gptoss": None,  # Its channels set reasoning apart.
    "none": None,
}

KNOWN_SYNTAXES = [syntax for syntaxes in TOOL_PARSERS.values() for syntax in syntaxes]
KNOWN_TAGS = sorted({tag for syntax in KNOWN_SYNTAXES for tag in syntax.tags})


def lookup(table: Mapping[str, T], name: str, kind: str) -> T:
    if name not in table:
        known = ", ".join(table)
        raise ModelUnavailable(f"there is no {kind} parser {name!r}; choose from {known}")
    return table[name]
