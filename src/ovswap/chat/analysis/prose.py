"""Find the marks around a model's reasoning and its answer, and the one that ends its turn."""

from typing import NamedTuple

from ovswap.chat.analysis.fallback import mentioned_reasoning
from ovswap.chat.analysis.history_rules import reasoned_turn
from ovswap.chat.analysis.probe import ANSWER, ONE_CALL, THOUGHT, Probe, calling, turn
from ovswap.chat.replies.marks import TAG, common_end, common_start
from ovswap.chat.replies.syntaxes import ReasoningSyntax


class Prose(NamedTuple):
    reasoning: ReasoningSyntax | None
    around_text: tuple[str, str]
    ending: str
    """All that the template puts after an answer and its marks."""

    @property
    def turn_end(self) -> str | None:
        match = TAG.match(self.ending.lstrip())
        return match[0] if match else None

    def without_reasoning(self, reply: str) -> str:
        """Templates put empty reasoning before a reply that had none."""
        for mark in (self.reasoning.opener, self.reasoning.closer) if self.reasoning else ():
            reply = reply.lstrip().removeprefix(mark)
        return reply.lstrip()


def learn_prose(probe: Probe) -> Prose:
    prose = Prose(_rendered_reasoning(probe) or mentioned_reasoning(probe.template), ("", ""), "")
    before, found, after = probe.reply(turn("assistant", ANSWER)).partition(ANSWER)
    if not found:
        return prose
    before = prose.without_reasoning(before)
    if not (before and probe.rules.past_calls):
        return prose._replace(ending=after)
    # A mark that calls lack belongs to the answer. One that they share is the turn's header.
    with_call = prose.without_reasoning(probe.reply(calling(ONE_CALL)))
    if with_call.startswith(before):
        return prose._replace(ending=after)
    ending = common_end(after, with_call) or after
    closer = after.removesuffix(ending).strip()
    return prose._replace(around_text=(before.strip(" "), closer), ending=ending)


def _rendered_reasoning(probe: Probe) -> ReasoningSyntax | None:
    before, _, after = reasoned_turn(probe).partition(THOUGHT)
    if (closer := TAG.match(after.lstrip())) is None:
        return None
    header = probe.after_question()
    plain = probe.after_question(turn("assistant", ANSWER)).partition(ANSWER)[0]
    own_start = before.removeprefix(common_start(before, header))
    between = after.partition(ANSWER)[0]
    answer_start = common_end(between, plain.removeprefix(common_start(plain, header)))
    candidates = [
        *((before[tag.start() :], closer[0]) for tag in list(TAG.finditer(before))[-1:]),
        (own_start, between.removesuffix(answer_start)),
        # Some templates open the reasoning only when they prompt for a reply.
        (header.removeprefix(common_start(before, header)), closer[0]),
    ]
    for marks in candidates:
        syntax = ReasoningSyntax(*map(str.strip, marks))
        # Marks that a plain answer also stands between do not set reasoning apart.
        if all(map(str.strip, marks)) and plain.rfind(syntax.opener) <= plain.rfind(syntax.closer):
            return syntax
    return None
