"""Errors as users should read them."""

import re

_SOURCE_LOCATION = re.compile(r"(Caught exception: |Exception from \S+|(?<= failed) at \S+)")


def plain_message(error: Exception) -> str:
    """The error's message on one line, without the C++ source locations that OpenVINO adds."""
    words = _SOURCE_LOCATION.sub("", str(error)).split() or str(error).split()
    return " ".join(words)[-1000:] or type(error).__name__


def last_line(error: Exception) -> str:
    """The last line of one of GenAI's failed checks is its explanation."""
    return str(error).strip().splitlines()[-1]
