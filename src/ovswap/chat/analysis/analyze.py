"""The entry point: run every analysis on one template."""

from collections.abc import Collection, Mapping
from typing import Any

from ovswap.chat.analysis.call_syntax import detect_call_syntax
from ovswap.chat.analysis.content import detect_content_syntax
from ovswap.chat.analysis.fallback import fallback_profile, has_trigger, known_syntaxes_in
from ovswap.chat.analysis.history_rules import detect_history_rules
from ovswap.chat.analysis.probe import ASK, QUESTION, Probe
from ovswap.chat.history import render_conversation
from ovswap.chat.replies.delimiters import TAG
from ovswap.chat.replies.named_parsers import HARMONY, HERMES, KNOWN_SYNTAXES
from ovswap.chat.template_profile import HistoryRules, TemplateProfile
from ovswap.errors import OvswapError


def analyze_template(
    template: str, variables: Mapping[str, Any], tokens: Collection[str]
) -> TemplateProfile:
    """`variables` has the special tokens. `tokens` are the known call tags in the vocabulary."""
    try:
        return _analyze(Probe(template, variables, HistoryRules()), tokens)
    except OvswapError as error:
        return fallback_profile(template, str(error))
    except Exception as error:  # An untrusted template can write anything at all.
        return fallback_profile(template, f"its output was not understood ({error!r})")


def _analyze(probe: Probe, tokens: Collection[str]) -> TemplateProfile:
    template, probe = probe.template, detect_history_rules(probe)
    if not probe.shows([ASK], QUESTION):
        # The probe hides the template's own error, if it has one. This raises it.
        render_conversation(template, [ASK], probe.variables, TemplateProfile())
        return fallback_profile(template, "the template does not show a user's message")
    content = detect_content_syntax(probe)
    detected = detect_call_syntax(probe, content)
    instructed = known_syntaxes_in(probe.render([ASK]))
    mentioned = [*instructed, *known_syntaxes_in(f"{template} {' '.join(tokens)}")]
    if detected is HARMONY:
        return TemplateProfile(history=probe.rules, calls=(HARMONY,), calls_from="calls")
    if detected is None:
        # Calls that the model is shown have to be in the syntax that will be read.
        probe = probe.with_rules(past_calls=None)
        calls = [*mentioned, HERMES, *filter(has_trigger, KNOWN_SYNTAXES)]
    elif has_trigger(detected):
        calls = [detected, *mentioned]
    else:  # The template's instructions can ask for a tag that its own calls leave out.
        same_head = [each for each in KNOWN_SYNTAXES if each.head == detected.head]
        calls = [*instructed, detected, *same_head, *mentioned]
    turn_end = TAG.match(content.ending.lstrip())
    # Generation must not stop at a tag that also occurs before the last call is complete.
    call_tags = TAG.findall(calls[0].opening + calls[0].head + (calls[0].separator or ""))
    return TemplateProfile(
        history=probe.rules,
        calls=tuple(each for each in dict.fromkeys(calls) if each is not HARMONY),
        calls_from="calls" if detected else "tags" if mentioned else "nothing",
        reasoning=content.reasoning,
        around_content=content.around_content,
        turn_end=turn_end[0] if turn_end and turn_end[0] not in call_tags else None,
    )
