"""What can be told from a template's text alone, for what it cannot be made to show."""

import re

from ovswap.chat.replies.calls import entrances
from ovswap.chat.replies.named_parsers import HARMONY, HERMES, KNOWN_SYNTAXES, REASONING_PARSERS
from ovswap.chat.replies.syntaxes import CallSyntax, ReasoningSyntax
from ovswap.chat.template_profile import TemplateProfile

_CLOSING_THOUGHT_TAG = re.compile(r"(?i)[<\[]/[\w:|]{0,20}(think|thought|reason)[\w|]{0,20}[>\]]")


def unlearned(template: str, problem: str) -> TemplateProfile:
    """For a template that cannot be asked. It may still work, given the right variables."""
    calls = [each for each in known_syntaxes_in(template) if each is not HARMONY]
    return TemplateProfile(
        calls=tuple(dict.fromkeys((*calls, HERMES))),
        calls_from="marks" if calls else "nothing",
        reasoning=mentioned_reasoning(template),
        problem=problem,
    )


def mentioned_reasoning(template: str) -> ReasoningSyntax | None:
    """A template that shows no reasoning may still ask for it, or cut it from past turns."""
    if match := _CLOSING_THOUGHT_TAG.search(template):
        return ReasoningSyntax(match[0].replace("/", "", 1), match[0])
    known = filter(None, REASONING_PARSERS.values())
    return next(
        (each for each in known if each.opener in template or each.closer in template), None
    )


def is_announced(syntax: CallSyntax) -> bool:
    return entrances(syntax)[0].trigger is not None


def known_syntaxes_in(text: str) -> list[CallSyntax]:
    """Those whose marks are all there, the one with the most marks first."""

    def marks(syntax: CallSyntax) -> set[str]:
        return {entrances(syntax)[0].trigger or "", *syntax.tags}

    announced = filter(is_announced, KNOWN_SYNTAXES)
    found = [each for each in announced if all(mark in text for mark in marks(each))]
    return sorted(found, key=lambda each: -len(marks(each)))
