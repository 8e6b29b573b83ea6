"""The prompt in which a language model is asked whether a document answers a query."""

import re
from typing import NamedTuple

from ovswap.chat.template_jobs import Render
from ovswap.chat.template_profile import TemplateProfile
from ovswap.errors import ModelUnavailable
from ovswap.inference.request_context import RequestContext
from ovswap.runtime.chat_templates import templates_of

_QWEN3_SYSTEM = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)
_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QUERY, _DOCUMENT = "\ue000query\ue000", "\ue000document\ue000"
"""They stand for the texts while a template is rendered."""
_TAG = re.compile(r"\s*<[^<>\s]+>")


class PromptedPair(NamedTuple):
    """The text that the model reads, in five parts."""

    opening: str
    query: str
    middle: str
    document: str
    closing: str


class RerankPrompt(NamedTuple):
    opening: str
    middle: str
    closing: str

    def around(self, query: str, document: str) -> PromptedPair:
        """Clients of OVMS and vLLM write the prompt into their texts. Theirs is then kept, and
        only taken apart, so that each chunk of a long document gets all of it."""
        if not (self.opening and query.startswith(_first_tag(self.opening))):
            return PromptedPair(self.opening, query, self.middle, document, self.closing)
        text, label = query + document, self.opening.rstrip().rpartition("\n")[2]
        start = query.find(label) + len(label) if label in query else 0
        middle = self.middle.rstrip(" ")
        found = text.find(middle, max(start, len(query) - len(self.middle)))
        left, right = (found, found + len(middle)) if found >= 0 else (len(query), len(query))
        found = text.rfind(self.closing, right)
        found = found if found >= 0 else text.rfind(_first_tag(self.closing), right)
        end = found if found >= 0 else len(text)
        return PromptedPair(
            text[:start], text[start:left], text[left:right], text[right:end], text[end:]
        )


async def prompt_of(ctx: RequestContext, instruction: str | None) -> RerankPrompt | None:
    """None for a model that reads the pair between its tokenizer's special tokens."""
    spec, facts = ctx.model.spec, ctx.facts
    instruction = instruction or facts.sentence.default_prompt
    template = templates_of(spec, facts).get("default", "")
    # A reranker that was trained from a chat model usually still has that model's template.
    has_roles = all(re.search(rf"""["']{role}["']""", template) for role in ("query", "document"))
    if has_roles or spec.chat_template:
        return await _rendered(ctx, template, instruction)
    if facts.model_type == "qwen3":
        return RerankPrompt(
            f"<|im_start|>system\n{_QWEN3_SYSTEM}<|im_end|>\n<|im_start|>user\n"
            f"<Instruct>: {instruction or _QWEN3_INSTRUCTION}\n<Query>: ",
            "\n<Document>: ",
            "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
        )
    if facts.is_language_model:
        raise ModelUnavailable(
            f"{spec.name} is a language model with no prompt for reranking; set chatTemplate to "
            "one that shows the messages with the roles query and document"
        )
    return None


async def _rendered(ctx: RequestContext, template: str, instruction: str) -> RerankPrompt:
    texts = {"system": instruction, "query": _QUERY, "document": _DOCUMENT}
    messages = [{"role": role, "content": text} for role, text in texts.items() if text]
    variables = {**ctx.facts.special_tokens, "add_generation_prompt": True}
    job = Render(template, messages, variables, TemplateProfile())
    parts = re.split(f"({_QUERY}|{_DOCUMENT})", (await ctx.runtime.renderers.run(job)).decode())
    if parts[1::2] != [_QUERY, _DOCUMENT]:
        raise ModelUnavailable(
            f"the template of {ctx.model.name} must show the query, then the document, once each"
        )
    return RerankPrompt(*parts[::2])


def _first_tag(text: str) -> str:
    tag = _TAG.match(text)
    return tag[0] if tag else text
