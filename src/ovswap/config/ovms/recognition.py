"""Recognise a command that only has OVMS serve one model, which a worker of ours can do."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from ovswap.config.command_lines import split_command
from ovswap.config.spec import ServedName
from ovswap.config.values import Value
from ovswap.errors import ConfigError

_SHELLS = ("powershell", "pwsh", "cmd", "sh", "bash")
_SCRIPT_FLAGS = ("-command", "-c", "-lc", "/c")
_ONLY_WAITS = ("start-sleep", "sleep", "timeout", "wait", "pause")
_STATEMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|[^;&\n])+""")
_SERVER_FLAGS = ("rest_port", "port", "rest_bind_address", "grpc_bind_address", "config_path")


def model_started_by(
    command: Value,
    environment: Mapping[str, str],
    repository: Path | None,
    warnings: list[str],
    files: list[Path],
) -> ServedName | None:
    arguments = _ovms_arguments(command.text())
    if arguments is None:
        return None
    # protobuf takes a while to import, and most configs have no use for it.
    from ovswap.config.ovms.flag_models import single_model, with_cache_folder
    from ovswap.config.ovms.flags import Flags

    try:
        flags = Flags(arguments, {**os.environ, **environment}, warnings, command)
        adds = flags.get("add_to_config")
        if not (adds or flags.get("model_path") or flags.get("source_model")):
            return None
        repository = flags.repository(repository)
        model = with_cache_folder(single_model(flags, repository, files), flags)
    except ConfigError as error:
        return ServedName.unusable("", f"{command.place}: {error}")
    worker = model.worker
    if worker.source:  # It is to be pulled into this command's repository, not the config's.
        model = model.with_worker(conversion=replace(worker.conversion, into=repository))
    if worker.path and not worker.path.exists() and not model.problem:
        pull = f"ovswap --pull --source_model {model.name}"
        model = replace(model, problem=f"{worker.path} does not exist; run {pull}, then reload")
    for flag in _SERVER_FLAGS:  # These only say how the proxy would have reached it.
        flags.get(flag)
    flags.warn_of_unused()
    return model


def _ovms_arguments(command: str) -> list[str] | None:
    """The arguments to ovms, if the command does nothing else but wait."""
    # A file written on Windows is split by its rules on any system.
    windows = os.name == "nt" or bool(re.search(r"(?i)\.exe\b|powershell|\b[a-z]:\\", command))
    windows = windows and not re.match(r"\s*(\S*/)?(ba)?sh\s", command)
    words = split_command(command, windows=windows)
    statements = [words]
    if words and _program(words[0]) in _SHELLS:
        start = next((at for at, word in enumerate(words) if word.lower() in _SCRIPT_FLAGS), None)
        script = " ".join(words[start + 1 :]) if start else ""
        if windows:
            script = script.replace("'", '"')
        statements = [split_command(each, windows=windows) for each in _STATEMENT.findall(script)]
    statements = [each[1:] if each[0] == "exec" else each for each in statements if each]
    work = [each for each in statements if each and not _only_waits(each)]
    return work[0][1:] if len(work) == 1 and _program(work[0][0]) == "ovms" else None


def _only_waits(words: list[str]) -> bool:
    return _program(words[0]) in _ONLY_WAITS or words == ["tail", "-f", "/dev/null"]


def _program(word: str) -> str:
    return PureWindowsPath(word).name.lower().removesuffix(".exe")
