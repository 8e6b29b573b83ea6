"""Describe a template's profile, for `ovswap check` and the log."""

from ovswap.chat.template_profile import HistoryRules, TemplateProfile

_EVIDENCE = {
    "calls": "learned from the template's own calls",
    "tags": "the template shows no call, but it or the tokenizer has these marks",
    "config": "named by toolParser",
    "nothing": "the template shows no call and has no known marks, so this is asked for",
}


def describe(profile: TemplateProfile) -> dict[str, str]:
    if profile.calls:
        example = profile.calls[0].write([("NAME", {"KEY": "VALUE"})]).replace("\n", "\\n")
        calls = f"{example} ({_EVIDENCE[profile.calls_from]})"
    else:
        calls = "not read (toolParser is none)"
    reasoning = "none"
    if profile.reasoning:
        reasoning = f"between {profile.reasoning.opener} and {profile.reasoning.closer}"
    elif any(syntax.in_channels for syntax in profile.calls):
        reasoning = "in the analysis channel"
    summary = {"calls": calls, "reasoning": reasoning}
    if profile.problem:
        return {"nothing learned": profile.problem, **summary}
    history = "; ".join(_adjustments(profile.history)) or "taken as it is sent"
    return {"tools": _tools(profile.history), **summary, "history": history}


def _tools(rules: HistoryRules) -> str:
    if rules.tools_in_system:
        return "given to the template inside the system message"
    if rules.tools_variable:
        return f"given to the template as {rules.tools_variable!r}"
    return "described in the system message, since the template shows none"


def _adjustments(rules: HistoryRules) -> list[str]:
    calls, field = rules.past_calls, rules.reasoning_field
    applies = {
        "text is given as a list of parts": rules.content_in_parts,
        "a system message joins the user's": rules.system == "nowhere",
        "a later system message becomes the user's": rules.system == "first",
        "messages in a row from one role are merged": rules.merges_repeated_roles,
        "an empty user's turn goes before an opening reply": rules.opens_with_user,
        "an empty reply goes between a result and the user": rules.answers_results,
        "past calls are written into the text": calls is None,
        "call ids are rewritten": calls and calls.ids != "any",
        "each call gets a turn of its own": calls and calls.one_at_a_time,
        "text before a call gets a turn of its own": calls and calls.text_apart,
        "results are shown as the user's": rules.results == "as user",
        f"past reasoning goes under {field!r}": field != "reasoning_content",
        "past reasoning is given as a part": rules.reasoning_in_parts,
    }
    return [adjustment for adjustment, is_made in applies.items() if is_made]
