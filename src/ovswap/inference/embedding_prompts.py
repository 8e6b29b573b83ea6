"""Choose the words that an embedder reads before each text."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

from ovswap.errors import BadRequest
from ovswap.inference.request_context import RequestContext
from ovswap.inference.requests.validation import Body

log = logging.getLogger("ovswap")

_QUERY = ("query", "search_query", "retrieval.query")
_DOCUMENT = ("document", "passage", "corpus", "search_document", "retrieval.passage")
_OTHER_INPUT_TYPES = ("classification", "clustering")


class PromptFields(Body):
    prompt_name: str | None = None
    input_type: str | None = None

    @classmethod
    def translated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """A request's `input_type` must also beat a `prompt_name` in the model's defaults."""
        return {"prompt_name": None, **fields} if fields.get("input_type") else fields


def choose_prompt(ctx: RequestContext, fields: PromptFields, texts: list[str]) -> str:
    """The config's prompts come before those of the model's files."""
    configured, sentence = ctx.model.spec.options.prompts, ctx.facts.sentence
    prompts = {**sentence.prompts, **configured}
    default = prompts.get(sentence.default_prompt_name, "")
    if fields.prompt_name:
        field, prompt = "prompt_name", prompts.get(fields.prompt_name)
    elif input_type := (fields.input_type or "").lower():
        field, prompt = "input_type", next(iter(_named(input_type, configured)), None)
        prompt = _prompt_for(input_type, prompts, default) if prompt is None else prompt
    else:
        return default
    if prompt is None:
        remedy = f"set prompt_name to one of {', '.join(prompts)}"
        lack = "its files name no prompts, so set 'prompts' in its config if it needs any"
        raise BadRequest(
            f"{ctx.model.name} has no prompt for this {field}; {remedy if prompts else lack}", field
        )
    if not (configured or any(prompts.values())):
        _check_needs_no_prompt(ctx, field, texts)
    return prompt


def _check_needs_no_prompt(ctx: RequestContext, field: str, texts: list[str]) -> None:
    """A card is prose, which is reason enough to refuse a text but not to change its vector."""
    if not (prefixes := ctx.facts.sentence.card_prefixes):
        _warn_once(ctx.model.name)
    elif not all(text.startswith(prefixes) for text in texts):
        query, document = prefixes
        raise BadRequest(
            f"{ctx.model.name} has no prompt for this {field}, but its card gives prefixes; start "
            f'each text with one, or put prompts: {{query: "{query}", document: "{document}"}} '
            "in its config",
            field,
        )


def _synonyms(input_type: str) -> tuple[str, ...]:
    return next((names for names in (_QUERY, _DOCUMENT) if input_type in names), ())


def _named(input_type: str, prompts: Mapping[str, str]) -> list[str]:
    """The prompts that have the type's name or a synonym, the best first."""
    by_name = {name.lower(): text for name, text in prompts.items()}
    return [by_name[name] for name in (input_type, *_synonyms(input_type)) if name in by_name]


def _prompt_for(input_type: str, prompts: Mapping[str, str], default: str) -> str | None:
    """The prompt for an `input_type`, or None to refuse it. Some clients always send a type, so
    a model with no prompt for a well-known one accepts it."""
    named, kind = _named(input_type, prompts), _synonyms(input_type)
    if prompt := next(filter(None, named), None):
        return prompt
    if kind == _QUERY and any(text for name, text in prompts.items() if "query" in name.lower()):
        return None  # It has prompts for several kinds of query, and we cannot choose.
    if kind or named:
        return ""
    return default if input_type in _OTHER_INPUT_TYPES else None


@functools.lru_cache(maxsize=1024)
def _warn_once(name: str) -> None:
    """Its card may be missing, or give prefixes in words of its own."""
    log.warning(
        "%s has no prompts, so input_type changes nothing. If its card gives prefixes, as e5's "
        "does, set them as 'prompts' in its config",
        name,
    )
