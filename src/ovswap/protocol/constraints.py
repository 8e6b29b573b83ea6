"""What a reply has to look like, as a tree that each engine compiles with its own library."""

import msgspec


class Unenforceable(Exception):
    """A grammar library has refused a constraint."""

    def __init__(self, cause: str) -> None:
        cause = " ".join(cause[:1000].split())[:300]
        super().__init__(f"the schema or grammar cannot be enforced: {cause}")


class _Part(msgspec.Struct, frozen=True, tag=True):
    pass


class Exactly(_Part, frozen=True):
    text: str


class Pattern(_Part, frozen=True):
    """Text that the regular expression matches from end to end."""

    regex: str


class JsonValue(_Part, frozen=True):
    schema: str


class Grammar(_Part, frozen=True):
    """Text that the rule `root` of a GBNF grammar matches."""

    gbnf: str


class Until(_Part, frozen=True):
    """Any text, up to and including the first `closer`."""

    closer: str


class Series(_Part, frozen=True):
    parts: "tuple[Constraint, ...]"


class OneOf(_Part, frozen=True):
    parts: "tuple[Constraint, ...]"


class Repeated(_Part, frozen=True):
    """Once or more. Nothing but its closing may follow it, since xgrammar could not tell where."""

    part: "Constraint"
    separator: str
    closing: str = ""


Constraint = Exactly | Pattern | JsonValue | Grammar | Until | Series | OneOf | Repeated


def series(*parts: Constraint | str) -> Constraint:
    """The parts one after another, with neighbouring texts joined and empty ones left out."""
    flat: list[Constraint] = []
    for given in parts:
        part = Exactly(given) if isinstance(given, str) else given
        for each in part.parts if isinstance(part, Series) else (part,):
            if isinstance(each, Exactly) and flat and isinstance(last := flat[-1], Exactly):
                flat[-1] = Exactly(last.text + each.text)
            elif each != Exactly(""):
                flat.append(each)
    return Series(tuple(flat)) if len(flat) > 1 else flat[0] if flat else Exactly("")


def one_of(*parts: Constraint | str) -> Constraint:
    options = tuple(dict.fromkeys(map(series, parts)))
    return OneOf(options) if len(options) > 1 else options[0]
