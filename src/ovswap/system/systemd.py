"""The server as a systemd unit: the system's for root, and else the user's own."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

assert sys.platform != "win32"

_DESCRIPTION = "Description=ovswap, a server for OpenVINO models"
_UNIT = """\
[Unit]
{description}
After=network.target

[Service]
ExecStart={command}
ExecReload=kill -HUP $MAINPID
WorkingDirectory={folder}
Environment={variables}
Restart=on-failure
RestartSec=5
# Only the server is told to stop, so that it can drain its workers first.
KillMode=mixed
TimeoutStopSec=100
# A worker that runs out of memory is replaced; the server goes on.
OOMPolicy=continue

[Install]
WantedBy={target}
"""


def define(
    name: str, program: Sequence[str], arguments: Sequence[str], variables: Mapping[str, str]
) -> str:
    words = [
        _quoted(program[0]),
        *(_quoted(w).replace("$", "$$") for w in (*program[1:], *arguments)),
    ]
    return _UNIT.format(
        description=_DESCRIPTION,
        command=" ".join(words),
        folder=os.getcwd().replace("%", "%%").replace("\n", "\\n"),
        variables=" ".join(_quoted(f"{key}={value}") for key, value in variables.items()),
        target="default.target" if os.geteuid() else "multi-user.target",
    )


def install(name: str, definition: str) -> str:
    """Gives what to tell the user."""
    file = _unit_file(name)
    _systemctl("daemon-reload")  # Fails before anything is written, where there is no systemd.
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(definition, encoding="utf-8", errors="surrogateescape")
    for step in ["daemon-reload"], ["enable", file.name], ["restart", file.name]:
        _systemctl(*step)
    advice = f"Installed {file}. Its log: journalctl {'--user ' * bool(os.geteuid())}-u {name}"
    return advice + "\nTo run it while logged out: loginctl enable-linger" * bool(os.geteuid())


def uninstall(name: str) -> None:
    file = _unit_file(name)
    if not file.exists():
        raise OSError(f"{file} does not exist")
    _systemctl("disable", "--now", file.name)
    file.unlink()
    _systemctl("daemon-reload")


def _unit_file(name: str) -> Path:
    settings = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    folder = settings / "systemd/user" if os.geteuid() else Path("/etc/systemd/system")
    file = folder / f"{name}.service"
    if file.exists() and _DESCRIPTION not in file.read_text(errors="replace"):
        raise OSError(f"{file} belongs to something else")
    return file


def _systemctl(*arguments: str) -> None:
    command = ["systemctl", *(["--user"] if os.geteuid() else []), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise OSError(f"{' '.join(command)} failed: {' '.join(result.stderr.split())}")


def _quoted(word: str) -> str:
    for plain, escaped in ("\\", "\\\\"), ('"', '\\"'), ("\n", "\\n"), ("%", "%%"):
        word = word.replace(plain, escaped)
    return f'"{word}"'
