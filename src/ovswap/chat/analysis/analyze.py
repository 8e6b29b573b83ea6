"""Learn everything from one template."""

from collections.abc import Collection, Mapping
from typing import Any

from ovswap.chat.analysis.call_syntax import learn_call_syntax
from ovswap.chat.analysis.fallback import is_announced, known_syntaxes_in, unlearned
from ovswap.chat.analysis.history_rules import learn_history_rules
from ovswap.chat.analysis.probe import ASK, QUESTION, Probe
from ovswap.chat.analysis.prose import learn_prose
from ovswap.chat.history import render_conversation
from ovswap.chat.replies.marks import TAG
from ovswap.chat.replies.named_parsers import HARMONY, HERMES, KNOWN_SYNTAXES
from ovswap.chat.replies.syntaxes import CallSyntax
from ovswap.chat.template_profile import HistoryRules, TemplateProfile
from ovswap.errors import OvswapError


def learn(template: str, variables: Mapping[str, Any], tokens: Collection[str]) -> TemplateProfile:
    """`variables` has the special tokens. `tokens` are the known call tags in the vocabulary."""
    try:
        return _learn(Probe(template, variables, HistoryRules()), tokens)
    except OvswapError as error:
        return unlearned(template, str(error))
    except Exception as error:  # A stranger's template can write anything at all.
        return unlearned(template, f"its output was not understood ({error!r})")


def _learn(probe: Probe, tokens: Collection[str]) -> TemplateProfile:
    template, probe = probe.template, learn_history_rules(probe)
    if not probe.shows([ASK], QUESTION):
        render_conversation(template, [ASK], probe.variables, TemplateProfile())  # To hear why.
        return unlearned(template, "the template does not show a user's message")
    prose, instructions = learn_prose(probe), probe.render([ASK])
    learned = learn_call_syntax(probe, prose)
    instructed = known_syntaxes_in(instructions)
    mentioned = [*instructed, *known_syntaxes_in(f"{template} {' '.join(tokens)}")]
    if learned is HARMONY:
        return TemplateProfile(history=probe.rules, calls=(HARMONY,), calls_from="calls")
    if learned is None:
        # Calls that the model is shown have to be in the syntax that will be read.
        probe = probe.having(past_calls=None)
        calls = [*mentioned, HERMES, *filter(is_announced, KNOWN_SYNTAXES)]
    elif is_announced(learned):
        calls = [learned, *mentioned]
    else:  # The template's instructions can ask for a mark that its own calls leave out.
        twins = [each for each in KNOWN_SYNTAXES if each.head == learned.head]
        calls = [*instructed, learned, *twins, *mentioned]
    return TemplateProfile(
        history=probe.rules,
        calls=tuple(each for each in dict.fromkeys(calls) if each is not HARMONY),
        calls_from="calls" if learned else "marks" if mentioned else "nothing",
        reasoning=prose.reasoning,
        around_text=prose.around_text,
        turn_end=None if prose.turn_end in _tags_within(calls[0]) else prose.turn_end,
    )


def _tags_within(syntax: CallSyntax) -> list[str]:
    """Generation must not stop at one of these."""
    return TAG.findall(syntax.opening + syntax.head + (syntax.separator or ""))
