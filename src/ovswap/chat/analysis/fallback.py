"""Search a template's source for known tags, where rendering samples does not reveal a syntax."""

import re

from ovswap.chat.replies.calls import call_prefixes
from ovswap.chat.replies.named_parsers import HARMONY, HERMES, KNOWN_SYNTAXES, REASONING_PARSERS
from ovswap.chat.replies.syntaxes import CallSyntax, ReasoningSyntax
from ovswap.chat.template_profile import TemplateProfile

_REASONING_CLOSER = re.compile(r"(?i)[<\[]/[\w:|]{0,20}(think|thought|reason)[\w|]{0,20}[>\]]")


def fallback_profile(template: str, problem: str) -> TemplateProfile:
    """The profile of a template whose analysis failed. It may still render, given its variables."""
    calls = [each for each in known_syntaxes_in(template) if each is not HARMONY]
    return TemplateProfile(
        calls=tuple(dict.fromkeys((*calls, HERMES))),
        calls_from="tags" if calls else "nothing",
        reasoning=mentioned_reasoning(template),
        problem=problem,
    )


def mentioned_reasoning(template: str) -> ReasoningSyntax | None:
    """A template that shows no reasoning may still ask for it, or cut it from past turns."""
    if match := _REASONING_CLOSER.search(template):
        return ReasoningSyntax(match[0].replace("/", "", 1), match[0])
    known = filter(None, REASONING_PARSERS.values())
    mentioned = (each for each in known if each.opener in template or each.closer in template)
    return next(mentioned, None)


def has_trigger(syntax: CallSyntax) -> bool:
    return call_prefixes(syntax)[0].trigger is not None


def known_syntaxes_in(text: str) -> list[CallSyntax]:
    """The named parsers' syntaxes whose tags all occur in the text, those with most tags first."""

    def tags(syntax: CallSyntax) -> set[str]:
        return {call_prefixes(syntax)[0].trigger or "", *syntax.tags}

    triggered = filter(has_trigger, KNOWN_SYNTAXES)
    found = [each for each in triggered if all(tag in text for tag in tags(each))]
    return sorted(found, key=lambda each: -len(tags(each)))
