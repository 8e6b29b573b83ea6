"""What the front asks of the process that runs chat templates."""

from typing import Any

import msgspec

from ovswap.chat.template_profile import TemplateProfile


class Analyze(msgspec.Struct, frozen=True, tag=True):
    """Answered by `TemplateProfile`."""

    template: str
    special_tokens: dict[str, str]
    tags: list[str]
    """Those of the named parsers' tags that are tokens of the model."""


class Render(msgspec.Struct, frozen=True, tag=True):
    """Answered by the prompt."""

    template: str
    messages: list[dict[str, Any]]
    variables: dict[str, Any]
    profile: TemplateProfile
