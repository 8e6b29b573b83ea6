"""Work out from a server's command line which files its service has to reach."""

import contextlib
import dataclasses
import itertools
import os
import re
import site
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import ovswap
from ovswap.config.formats import read_config
from ovswap.config.native.reader import read_yaml_config
from ovswap.config.spec import Config
from ovswap.errors import EmptyConfig
from ovswap.system import children
from ovswap.system.service_plan import ServicePlan

_KEPT_VARIABLES = (
    *("OVSWAP_HOME", "OVSWAP_LISTEN", "OVSWAP_GRPC_LISTEN", "OVSWAP_ALLOWED_HOSTS"),
    *("OVMS_MODEL_REPOSITORY_PATH", "MODEL_NAME", "PATH"),
)
_FIRST_FREE_PORT = 1024


def plan_service(name: str, arguments: Sequence[str], account: str | None) -> ServicePlan:
    variables = {key: os.environ[key] for key in _KEPT_VARIABLES if key in os.environ}
    if "OVSWAP_HOME" in variables:
        variables["OVSWAP_HOME"] = str(_absolute(variables["OVSWAP_HOME"]))
    if site.getusersitepackages() in sys.path:  # Another account would look in its own.
        variables["PYTHONUSERBASE"] = site.getuserbase()
    words = [part for word in arguments for part in word.split("=", 1)]
    flags = {
        flag.lstrip("-"): value for flag, value in itertools.pairwise(words) if flag[:1] == "-"
    }
    config = _config_of(flags, is_own_command=arguments[0] == "serve")
    named = [*_program_paths(), *map(_absolute, filter(None, words[1:])), *_paths_read(config)]
    # Unlike Path.exists, this does not raise for a word that is too long to be a path.
    existing = {each for path in filter(os.path.exists, named) for each in _with_targets(path)}
    ports = [
        re.search(r"\d+$", value)
        for key, value in (variables | flags).items()
        if key.lower().endswith(("listen", "port"))
    ]
    return ServicePlan(
        name=name,
        program=children.command("ovswap"),
        arguments=arguments,
        variables=variables,
        working_folder=Path.cwd(),
        account=account,
        files=frozenset(filter(Path.is_file, existing)),
        folders=frozenset(filter(Path.is_dir, existing)),
        writable=frozenset(_folders_written(config, variables | flags)),
        has_low_port=any(0 < int(port[0]) < _FIRST_FREE_PORT for port in ports if port),
    )


def _config_of(flags: Mapping[str, str], *, is_own_command: bool) -> Config:
    file, folder = flags.get("config") or flags.get("config_path"), flags.get("config-dir")
    with contextlib.suppress(EmptyConfig):
        if folder:
            return read_yaml_config(_absolute(file) if file else None, _absolute(folder))
        if file:
            return read_config(_absolute(file))
        is_ovms = any(flag.endswith("port") for flag in flags)
        if not (is_own_command or is_ovms):
            return read_config(_absolute("config.yaml"))  # As llama-swap does.
    return Config()


def _program_paths() -> Iterator[Path]:
    # The first is the script's folder or the current one, which the service does not import from.
    yield from map(_absolute, sys.path if sys.flags.safe_path else sys.path[1:])
    yield from map(Path, (sys.prefix, sys.base_prefix, sys.executable, *ovswap.__path__))


def _paths_read(config: Config) -> Iterator[Path]:
    yield from _paths_within(config)
    for worker in (served.worker for served in config.models):
        if worker.handler:
            yield worker.handler.parent  # It may import what lies beside it.
        if worker.draft and worker.draft.path:
            yield worker.draft.path
        if worker.launch:
            yield from map(_absolute, filter(None, worker.launch.arguments))


def _paths_within(value: object) -> Iterator[Path]:
    if isinstance(value, Path):
        yield _absolute(value)
    elif dataclasses.is_dataclass(value):
        yield from _paths_within(vars(value))
    elif isinstance(value, Mapping | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _paths_within(each)


def _folders_written(config: Config, settings: Mapping[str, str]) -> Iterator[Path]:
    folders: list[object] = [config.policy.repository]
    folders += [part.conversion.into for part in config.stored_parts]
    folders += [served.worker.properties.get("CACHE_DIR") for served in config.models]
    folders += [settings.get("cache_dir")]
    if "source_model" in settings:
        folders += map(settings.get, ("model_repository_path", "OVMS_MODEL_REPOSITORY_PATH"))
    if "log_path" in settings:
        folders += [_absolute(settings["log_path"]).parent]
    for folder in filter(None, folders):
        yield _absolute(str(folder))


def _with_targets(path: Path) -> Iterator[Path]:
    """The path and what its links lead to, since the hub's cache keeps a model as links."""
    yield from (path, path.resolve())
    with contextlib.suppress(OSError):
        yield from (each.resolve() for each in path.iterdir() if each.is_symlink())


def _absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))
