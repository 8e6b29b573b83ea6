"""Prompts that ask a code model for the text between a prefix and a suffix."""

from collections.abc import Sequence

from ovswap.chat.infill_tokens import infill_tokens
from ovswap.errors import BadRequest
from ovswap.inference.prompting.prompts import Prompt
from ovswap.inference.prompting.tokenizing import tokenize_mixed
from ovswap.inference.request_context import TextContext


async def infill_prompt(
    ctx: TextContext,
    prefix: str,
    suffix: str,
    others: Sequence[tuple[str, str]] = (),
    middle: str = "",
) -> Prompt:
    """`others` are the names and texts of more files. `middle` is the start of the answer."""
    if (marks := infill_tokens(ctx.tokenizer)) is None:
        problem = f"{ctx.model.name} has no fill-in-the-middle tokens, so it cannot use a suffix"
        raise BadRequest(problem, "suffix")
    parts: list[str | int] = [""]  # For the opening tokens.
    for name, text in others:
        parts += [text + "\n\n"] if marks.file is None else [marks.file, f"{name}\n{text}"]
    if others and marks.file is not None:
        parts += [marks.file, "current\n"]
    if marks.middle is None:
        parts += [marks.suffix, suffix, marks.prefix, prefix + middle]
    else:
        parts += [marks.prefix, prefix, marks.suffix, suffix, marks.middle, middle]
    ids = await tokenize_mixed(ctx, parts, "prompt", add_special_tokens=True)
    return Prompt(ids, extra_stop_tokens=marks.ends)
