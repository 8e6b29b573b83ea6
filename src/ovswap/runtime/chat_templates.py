"""Each model's chat template, with its analysis."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import dataclass

import cachetools
import msgspec

from ovswap.chat.analysis.fallback import fallback_profile
from ovswap.chat.replies.named_parsers import KNOWN_TAGS
from ovswap.chat.template_jobs import Analyze
from ovswap.chat.template_profile import TemplateProfile
from ovswap.chat.tokenizer import Tokenizer
from ovswap.config.spec import ServedName
from ovswap.errors import BadRequest, OvswapError
from ovswap.runtime.processes.rendering import Renderers
from ovswap.store.inspection import ModelFacts

log = logging.getLogger("ovswap")

_MAX_CACHED = 256


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    profile: TemplateProfile


def templates_of(spec: ServedName, facts: ModelFacts) -> Mapping[str, str]:
    """By name: `default`, and sometimes `tool_use`. The config's replaces all the model's own."""
    return {"default": spec.chat_template} if spec.chat_template else facts.chat_templates


class ChatTemplates:
    """Analyses each template once, in a renderer's process, however many requests are waiting."""

    def __init__(self, renderers: Renderers) -> None:
        self._renderers = renderers
        self._analyses = cachetools.LRUCache[object, asyncio.Task[TemplateProfile]](_MAX_CACHED)

    async def choose(
        self, spec: ServedName, facts: ModelFacts, tokenizer: Tokenizer, *, with_tools: bool
    ) -> ChatTemplate:
        templates = templates_of(spec, facts)
        source = (with_tools and templates.get("tool_use")) or templates.get("default")
        if not source:
            raise BadRequest(
                f"{spec.name} has no chat template; set chatTemplate, or use /v1/completions",
                "model",
            )
        tags = [tag for tag in KNOWN_TAGS if tokenizer.token_id(tag) is not None]
        key = source, *facts.special_tokens.items(), *tags
        if key not in self._analyses:
            job = Analyze(source, dict(facts.special_tokens), tags)
            self._analyses[key] = asyncio.create_task(self._analyze(spec.name, job))
        try:
            profile = await asyncio.shield(self._analyses[key])
        except OvswapError:  # No process could be had, which says nothing of the template.
            self._analyses.pop(key, None)
            raise
        parsers = spec.options.tool_parser, spec.options.reasoning_parser
        return ChatTemplate(source, profile.with_parsers(*parsers))

    async def _analyze(self, name: str, job: Analyze) -> TemplateProfile:
        try:
            profile = msgspec.json.decode(await self._renderers.run(job), type=TemplateProfile)
        except BadRequest as error:
            profile = fallback_profile(job.template, str(error))
        if profile.problem:
            log.warning("%s: nothing was learned from its chat template: %s", name, profile.problem)
        return profile
