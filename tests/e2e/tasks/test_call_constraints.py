"""Each detected call syntax, compiled by both grammar libraries and walked without a model."""

import json

import openvino_genai
import pytest
from support.call_styles import STYLES, needs_samples, sample_templates

from ovswap.chat.analysis.analyze import analyze_template
from ovswap.chat.replies.call_constraints import call_constraint
from ovswap.chat.replies.events import Arguments, CallStart
from ovswap.chat.replies.parser import ReplyFormat, ReplyParser
from ovswap.chat.tokenizer import TokenizerCache
from ovswap.worker.text.decoding.grammar import Grammars
from ovswap.worker.text.genai.grammar_check import uniform_pipeline
from ovswap.worker.text.genai.settings import prompt_tensor
from ovswap.worker.text.genai.structural_tags import structured_output

END, MAX_TOKENS = 2, 600
ARGUMENTS = {"port": "Née <1>", "days": 12, "boats": ["a"]}
TOOLS = {
    "tide": {
        "properties": {key: {"const": value} for key, value in ARGUMENTS.items()},
        "required": list(ARGUMENTS),
        "additionalProperties": False,
    }
}


@pytest.fixture(scope="module", params=["made-up", pytest.param("real", marks=needs_samples)])
def syntaxes(request):
    templates = STYLES if request.param == "made-up" else sample_templates()
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    return {analyze_template(text, special, []).calls[0]: name for name, text in templates.items()}


def walk_with_xgrammar(folder, size):
    pipeline = uniform_pipeline(openvino_genai.Tokenizer(folder), size)

    def walk(constraint, limit=MAX_TOKENS):
        config = openvino_genai.GenerationConfig(max_new_tokens=limit, stop_token_ids={END})
        config.structured_output_config = structured_output(constraint)
        return pipeline.generate(prompt_tensor([0]), config).tokens[0]

    return walk


def walk_with_llguidance(folder, size):
    grammars = Grammars(folder, END)

    def walk(constraint, limit=MAX_TOKENS):
        matcher, tokens = grammars.matcher(constraint, (END,)), []
        while tokens[-1:] != [END] and len(tokens) < limit:
            tokens.append(int(matcher.allowed(size).argmax()))
            matcher.accept(tokens[-1])
        return tokens

    return walk


@pytest.mark.parametrize("walker", [walk_with_xgrammar, walk_with_llguidance])
def test_what_a_constraint_allows_parses_as_the_call(small, syntaxes, walker):
    _, tokenizer = TokenizerCache().load(small)
    walk = walker(str(small), tokenizer.size)
    for syntax, name in syntaxes.items():
        *tokens, last = walk(call_constraint(syntax, TOOLS, several=False, stops=[]))
        text = tokenizer.decode(tokens)
        assert last == END, (name, text)
        parser = ReplyParser(ReplyFormat(calls=(syntax,), tools=TOOLS))
        start, arguments = parser.push(text, last=True)
        assert (start, type(arguments)) == (CallStart("tide"), Arguments), (name, text)
        assert json.loads(arguments.text) == ARGUMENTS, (name, text)
        # The first token is enough to show that the form for several calls compiles too.
        assert walk(call_constraint(syntax, TOOLS, several=True, stops=[]), 1)
