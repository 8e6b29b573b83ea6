"""Take paths, names and prompts out of the error texts that go into the report."""

import contextlib
import getpass
import re
import socket
from pathlib import Path, PurePath

_MAX_CHARACTERS = 1500
_SEPARATORS = r"[\\/]+"
# A path may have spaces, so an unknown one is taken to run to a quote, a colon or the line's end.
_ABSOLUTE_PATH = re.compile(r"""(?<![\w.>])(?:[A-Za-z]:|~)?[\\/]+[^\s"](?:(?!: )[^"\n])*""")
_RELATIVE_PATH = re.compile(r"""[^\s"'(]*[\\/][^\s"')]+""")
_SOURCE_FILE = re.compile(r"[\\/](\w+\.(?:cpp|hpp|py)(?::\d+:?)?)$")


class Scrubber:
    """Knows the user's and the host's names, and is told of folders, models' names and prompts."""

    def __init__(self) -> None:
        self._folders: list[PurePath] = []
        self._prompts: list[str] = []
        self._names = {socket.gethostname(), socket.gethostname().partition(".")[0]}
        with contextlib.suppress(OSError, KeyError, ImportError, RuntimeError):
            self._names.add(Path.home().name)
            self._names.add(getpass.getuser())

    def hide_folder(self, folder: PurePath) -> None:
        """Knowing where a path ends saves the words after it."""
        self._folders.append(folder)

    def hide_name(self, name: str) -> None:
        self._names.add(name)

    def hide_prompt(self, prompt: str) -> str:
        self._prompts.append(prompt)
        return prompt

    def scrub(self, text: str) -> str:
        for prompt in self._prompts:
            text = text.replace(prompt, "<prompt>")
        for folder in sorted(map(str, self._folders), key=len, reverse=True):
            spelling = _SEPARATORS.join(map(re.escape, re.split(_SEPARATORS, folder)))
            text = re.sub(rf"""(?i){spelling}(?:[\\/][^\s"':]*|(?![\w -]*[\\/]))""", "<path>", text)
        for path in _ABSOLUTE_PATH, _RELATIVE_PATH:
            text = path.sub(_stand_in, text)
        for name in sorted(filter(None, self._names), key=len, reverse=True):
            text = re.sub(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", "<name>", text)
        text, half = " ".join(text.split()), _MAX_CHARACTERS // 2
        return text if len(text) <= _MAX_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def _stand_in(path: re.Match[str]) -> str:
    """The bare name of one of OpenVINO's source files says where an error came from."""
    source = _SOURCE_FILE.search(path[0])
    return source[1] if source else "<path>"
