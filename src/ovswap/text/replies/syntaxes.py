"""The table of tool and reasoning syntaxes, and the choice among them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ovswap.errors import ModelUnavailable
from ovswap.protocol import Constraint, Form
from ovswap.text.replies import calls
from ovswap.text.replies.reader import Reader, Steps
from ovswap.text.replies.writer import Writer


@dataclass(frozen=True, kw_only=True)
class ToolSyntax:
    template_mark: str
    read: Callable[[Reader, Writer, str], Steps[None]] | None
    """None for gpt-oss, whose channels are read by the parser itself."""
    openers: tuple[str, ...]
    other_tags: tuple[str, ...] = ()
    leading_opener: str | None = None
    """Opens a call only at the very start of a reply."""
    form: Form
    """A call as the model writes it, with NAME for the tool."""
    separator: str | None
    brackets: tuple[str, str] = ("", "")

    def constraint(self, tools: Mapping[str, Any], *, several: bool) -> Constraint:
        forms = tuple(
            Form(
                self.form.opening.replace("NAME", name),
                json.dumps(schema),
                self.form.closing,
                self.form.as_xml_parameters,
            )
            for name, schema in tools.items()
        )
        opening, closing = self.brackets
        separator = self.separator if several else None
        return Constraint(forms=forms, separator=separator, opening=opening, closing=closing)


@dataclass(frozen=True)
class ReasoningSyntax:
    opener: str
    closer: str


_AS_OBJECT = Form('{"name": "NAME", "arguments": ', "", "}")
_MISTRAL = ToolSyntax(
    template_mark="[TOOL_CALLS]",
    read=calls.call_list,
    openers=("[TOOL_CALLS]",),
    form=_AS_OBJECT,
    separator=", ",
    brackets=("[TOOL_CALLS][", "]"),
)
HARMONY = ToolSyntax(
    template_mark="<|channel|>",
    read=None,
    openers=("<|channel|>", "<|start|>"),
    other_tags=("<|message|>", "<|end|>", "<|call|>", "<|return|>", "<|constrain|>"),
    form=Form("<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>", ""),
    separator=None,
)
HERMES = ToolSyntax(
    template_mark="<tool_call>",
    read=calls.hermes,
    openers=("<tool_call>",),
    other_tags=("</tool_call>",),
    form=Form(f"<tool_call>\n{_AS_OBJECT.opening}", "", "}\n</tool_call>"),
    separator="\n",
)
# The first whose mark is in a template is its syntax.
TOOL_SYNTAXES = {
    "gptoss": HARMONY,
    "gemma4": ToolSyntax(
        template_mark="<|tool_call>call:",
        read=calls.gemma,
        openers=("<|tool_call>",),
        other_tags=("<tool_call|>", calls.GEMMA_QUOTE),
        form=Form("<|tool_call>call:NAME", "", "<tool_call|>"),
        separator="",
    ),
    "qwen3coder": ToolSyntax(
        template_mark="<parameter=",
        read=calls.qwen_coder,
        openers=("<tool_call>", "<function="),
        other_tags=("</tool_call>",),
        form=Form("<tool_call>\n<function=NAME>\n", "", "\n</function>\n</tool_call>", True),
        separator="\n",
    ),
    "phi4": replace(
        _MISTRAL, template_mark="functools", openers=("functools[",), brackets=("functools[", "]")
    ),
    "devstral": ToolSyntax(
        template_mark="[ARGS]",
        read=calls.devstral,
        openers=("[TOOL_CALLS]",),
        other_tags=("[ARGS]", "[CALL_ID]"),
        form=Form("[TOOL_CALLS]NAME[ARGS]", ""),
        separator="",
    ),
    "mistral": _MISTRAL,
    "llama3": ToolSyntax(
        template_mark="<|python_tag|>",
        read=calls.llama,
        openers=("<|python_tag|>",),
        leading_opener="{",
        form=Form('{"name": "NAME", "parameters": ', "", "}"),
        separator="; ",
    ),
    "hermes3": HERMES,
}

_THINK = ReasoningSyntax("<think>", "</think>")
REASONING_SYNTAXES = {
    "gemma4": ReasoningSyntax("<|channel>thought", "<channel|>"),
    "qwen3": _THINK,
    "lfm2": _THINK,
    "minicpm5": _THINK,
    "gptoss": None,
}


def choose_tool_syntax(template: str, named: str | None) -> ToolSyntax | None:
    if named:
        return None if named == "none" else TOOL_SYNTAXES[_known(named, TOOL_SYNTAXES, "tool")]
    return next((each for each in TOOL_SYNTAXES.values() if each.template_mark in template), None)


def choose_reasoning_syntax(template: str, named: str | None) -> ReasoningSyntax | None:
    if named:
        return (
            None
            if named == "none"
            else REASONING_SYNTAXES[_known(named, REASONING_SYNTAXES, "reasoning")]
        )
    syntaxes = filter(None, REASONING_SYNTAXES.values())
    return next(
        (each for each in syntaxes if each.opener in template or each.closer in template), None
    )


def _known(name: str, table: Mapping[str, object], kind: str) -> str:
    if name not in table:
        raise ModelUnavailable(
            f"there is no {kind} parser {name!r}; choose from {', '.join(table)}, none"
        )
    return name
