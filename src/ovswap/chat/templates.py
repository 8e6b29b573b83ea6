"""Render chat templates in a sandbox, with the dialect of Jinja that transformers uses."""

import functools
import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import Namespace

from ovswap.errors import BadRequest, ModelUnavailable


class _GenerationTag(Extension):
    """{% generation %} marks text for training; a prompt just includes it."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **more: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **more)


# Unlike in transformers, a template may change lists and messages, as those for llama.cpp do.
_environment = SandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_environment.filters |= {"tojson": _to_json, "from_json": json.loads}
_environment.globals["raise_exception"] = _raise_exception
_environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


@functools.lru_cache(maxsize=64)
def _compiled(source: str) -> jinja2.Template:
    try:
        template = _environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        message = f"the model's chat template is broken at line {error.lineno}: {error.message}"
        raise ModelUnavailable(message) from error
    except (RecursionError, MemoryError, SyntaxError, ValueError) as error:
        raise ModelUnavailable(f"the model's chat template is broken: {error!r}") from error
    # Jinja's compiled code lets `set x.key = ...` change only instances of this name.
    template.root_render_func.__globals__["Namespace"] = Namespace, dict
    return template


def variables_of(source: str) -> set[str]:
    """The names that a template expects to be given."""
    _compiled(source)  # Says what is wrong with a broken one.
    return meta.find_undeclared_variables(_environment.parse(source))


def render_chat(source: str, variables: Mapping[str, Any]) -> str:
    template = _compiled(source)
    try:
        return template.render({"tools": None, "documents": None, **variables})
    except Exception as error:  # A template can fail in any way that Python can.
        cause = str(error) or type(error).__name__
        message = f"the model's chat template refused these messages: {cause}"
        raise BadRequest(message, "messages") from error
