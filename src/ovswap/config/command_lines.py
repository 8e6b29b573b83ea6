"""Split a command into words as llama-swap does: no shell, and each system's own quoting."""

import re
import sys

_POSIX_PIECE = re.compile(r"""'([^']*)'?|"((?:[^"\\]|\\.?)*)"?|\\(.?)|([^\s'"\\]+)|(\s+)""", re.S)
_WINDOWS_PIECE = re.compile(r'(\\*)"|(\s+)|(\\+|[^\s"\\]+)')


def without_comments(command: str) -> str:
    return "\n".join(line for line in command.split("\n") if not line.lstrip().startswith("#"))


def split_command(command: str, *, windows: bool = sys.platform == "win32") -> list[str]:
    lines = (line.strip() for line in without_comments(command).split("\n"))
    text = "\n".join(line[:-1] + " " if line.endswith("\\") else line for line in lines)
    return _split_windows(text) if windows else _split_posix(text)


def _split_posix(text: str) -> list[str]:
    words: list[list[str]] = [[]]
    for piece in _POSIX_PIECE.finditer(text):
        if piece[5]:
            words.append([])
        elif piece[2] is not None:
            words[-1].append(re.sub(r'\\([$`"\\])', r"\1", piece[2]))
        else:
            words[-1].append(piece[1] or piece[3] or piece[4] or "")
    return ["".join(word) for word in words if word]


def _split_windows(text: str) -> list[str]:
    words: list[list[str]] = [[]]
    quoted = False
    for piece in _WINDOWS_PIECE.finditer(text):
        if piece[1] is not None:
            pairs, escaped = divmod(len(piece[1]), 2)
            words[-1].append("\\" * pairs + '"' * escaped)
            quoted ^= not escaped
        elif piece[2] and not quoted:
            words.append([])
        else:
            words[-1].append(piece[0])
    return ["".join(word) for word in words if word]
