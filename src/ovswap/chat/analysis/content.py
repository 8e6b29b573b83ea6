"""Detect the delimiters around a model's reasoning and content, and the tag that ends its turn."""

from typing import NamedTuple

from ovswap.chat.analysis.fallback import mentioned_reasoning
from ovswap.chat.analysis.history_rules import reasoning_turn
from ovswap.chat.analysis.probe import ANSWER, ONE_CALL, REPLY, THOUGHT, Probe, call_turn
from ovswap.chat.replies.delimiters import TAG, common_prefix, common_suffix
from ovswap.chat.replies.syntaxes import ReasoningSyntax


class ContentSyntax(NamedTuple):
    reasoning: ReasoningSyntax | None
    around_content: tuple[str, str] = ("", "")
    ending: str = ""
    """All that the template puts after the content and its delimiters."""

    def without_reasoning(self, reply: str) -> str:
        """Templates put empty reasoning before a reply that had none."""
        for tag in (self.reasoning.opener, self.reasoning.closer) if self.reasoning else ():
            reply = reply.lstrip().removeprefix(tag)
        return reply.lstrip()


def detect_content_syntax(probe: Probe) -> ContentSyntax:
    content = ContentSyntax(_rendered_reasoning(probe) or mentioned_reasoning(probe.template))
    before, found, after = probe.reply(REPLY).partition(ANSWER)
    if not found:
        return content
    before = content.without_reasoning(before)
    if not (before and probe.rules.past_calls):
        return content._replace(ending=after)
    # A prefix that calls have too is the turn's header. Any other one delimits the content.
    with_call = content.without_reasoning(probe.reply(call_turn(ONE_CALL)))
    if with_call.startswith(before):
        return content._replace(ending=after)
    ending = common_suffix(after, with_call) or after
    closer = after.removesuffix(ending).strip()
    return content._replace(around_content=(before.strip(" "), closer), ending=ending)


def _rendered_reasoning(probe: Probe) -> ReasoningSyntax | None:
    before, _, after = reasoning_turn(probe).partition(THOUGHT)
    if (closer := TAG.match(after.lstrip())) is None:
        return None
    header = probe.after_question()
    plain = probe.after_question(REPLY).partition(ANSWER)[0]
    own_start = before.removeprefix(common_prefix(before, header))
    between = after.partition(ANSWER)[0]
    answer_start = common_suffix(between, plain.removeprefix(common_prefix(plain, header)))
    candidates = [
        *((before[tag.start() :], closer[0]) for tag in list(TAG.finditer(before))[-1:]),
        (own_start, between.removesuffix(answer_start)),
        # Some templates open the reasoning only when they prompt for a reply.
        (header.removeprefix(common_prefix(before, header)), closer[0]),
    ]
    for opening, closing in (map(str.strip, each) for each in candidates):
        # Delimiters that also enclose a plain answer do not set reasoning apart.
        if opening and closing and plain.rfind(opening) <= plain.rfind(closing):
            return ReasoningSyntax(opening, closing)
    return None
