"""A constraint in the terms of llguidance, which is what the decode loop uses."""

import json
import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from ovswap.protocol.constraints import (
    Constraint,
    Exactly,
    Grammar,
    JsonValue,
    OneOf,
    Pattern,
    Repeated,
    Series,
    Unenforceable,
    Until,
)

_JSON_STYLE = {
    "whitespace_flexible": False,  # Free white space would let a small model pad for ever.
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,  # What a grammar cannot say, the front checks in the finished reply.
}
_FEW_OPTIONS = 100
_TEXT = re.compile(r'"(?:\\.|[^\\"])*+"')
_START_RULE = re.compile(r'("(?:\\.|[^\\"])*+"|\[(?:\\.|[^\\\]])*+\]|#.*)|(?<![\w-])start(?![\w-])')


def new_matcher(tokenizer: LLTokenizer, constraint: Constraint) -> LLMatcher:
    """Raises Unenforceable. A client's grammar can also end the process, so try it elsewhere."""
    grammar = LLMatcher.grammar_from_lark(_Lark(tokenizer).grammar(constraint))
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    check(matcher)
    return matcher


def check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise Unenforceable(matcher.get_error())


class _Lark:
    """Writes a constraint in llguidance's dialect of Lark, with a rule for each part."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: list[str] = []

    def grammar(self, constraint: Constraint) -> str:
        start = self._expression(constraint)
        return "\n".join([f"start: {start}", "ANYTHING: /(?s:.*)/", *self._rules])

    def _expression(self, constraint: Constraint) -> str:
        match constraint:
            case Exactly(text):
                return self._literal(text)
            case Pattern(regex):
                return self._rule(f"/{regex_to_lark(regex, use_ascii='d')}/")
            case JsonValue(schema):
                styled = {**json.loads(schema), "x-guidance": _JSON_STYLE}
                return self._rule(f"%json {json.dumps(styled)}")
            case Grammar(gbnf):
                return self._rule(f"%lark {{\n{_from_gbnf(gbnf)}\n}}")
            case Until(closer):
                end = self._literal(closer)
                if "<[" in end:  # Free text holds no special token, so it ends by itself.
                    return f"ANYTHING {end}"
                return self._rule(f"ANYTHING {end}", "[lazy]")
            case Series(parts):
                return " ".join(map(self._expression, parts))
            case OneOf(parts):
                options = [self._expression(part) or '""' for part in parts]
                # The parser follows only 2,000 options at once. The lexer takes far more.
                is_terminal = len(options) > _FEW_OPTIONS and all(map(_TEXT.fullmatch, options))
                return self._rule(" | ".join(options), is_terminal=is_terminal)
            case Repeated(part, separator, closing):
                item = self._rule(self._expression(part))
                return f"{item} ({self._literal(separator)} {item})* {self._literal(closing)}"

    def _rule(self, body: str, options: str = "", *, is_terminal: bool = False) -> str:
        name = f"{'PART' if is_terminal else 'part'}{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def _literal(self, text: str) -> str:
        """A special token is matched by its number, never by its spelling."""
        tokens = self._tokenizer.tokenize_str(text, parse_special=True) if text else []
        pieces = []
        for token in filter(self._tokenizer.is_special_token, tokens):
            before, _, text = text.partition(self._tokenizer.decode_str([token]))
            pieces += [_quoted(before), f"<[{token}]>"]
        return " ".join(filter(None, [*pieces, _quoted(text)]))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def _from_gbnf(grammar: str) -> str:
    # The converter renames `root` to `start`, so a rule of that name has to make way.
    grammar = _START_RULE.sub(lambda match: match[1] or "start-rule", grammar)
    try:
        lark: str = gbnf_to_lark(grammar)
    except Exception as error:  # The converter raises nothing narrower.
        raise Unenforceable(str(error)) from None
    return lark
