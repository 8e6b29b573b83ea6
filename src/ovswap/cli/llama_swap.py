"""llama-swap's command line."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ovswap import __version__
from ovswap.cli.launch import LaunchOptions, launch
from ovswap.cli.options import CONFIG_POLL_SECONDS
from ovswap.config.names import parse_address
from ovswap.config.native.reader import read_yaml_config
from ovswap.config.overrides import Overrides
from ovswap.errors import ConfigError

_PATH_FLAGS = ("config", "config-dir", "tls-cert-file", "tls-key-file")
_OWN_FLAGS = (*_PATH_FLAGS, "listen", "watch-config", "version")


def recognises(arguments: Sequence[str]) -> bool:
    names = {
        argument.lstrip("-").partition("=")[0] for argument in arguments if argument[:1] == "-"
    }
    return not names.isdisjoint(_OWN_FLAGS)


def run(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="ovswap", allow_abbrev=False)
    for name in _PATH_FLAGS:
        parser.add_argument(f"-{name}", f"--{name}", type=lambda text: Path(text).absolute())
    parser.add_argument("-listen", "--listen")
    parser.add_argument("-device", "--device", help="override every model's device")
    parser.add_argument("-watch-config", "--watch-config", nargs="?", const="true")
    parser.add_argument("-version", "--version", action="version", version=f"ovswap {__version__}")
    flags = parser.parse_args(arguments)
    if bool(flags.tls_cert_file) != bool(flags.tls_key_file):
        raise ConfigError("give both -tls-cert-file and -tls-key-file, or neither")
    file = flags.config or (None if flags.config_dir else Path("config.yaml").absolute())
    overrides = Overrides(device=flags.device)
    launch(
        LaunchOptions(
            read_config=lambda: overrides.apply(read_yaml_config(file, flags.config_dir)),
            addresses=[parse_address(flags.listen or (":8443" if flags.tls_key_file else ":8080"))],
            poll_seconds=CONFIG_POLL_SECONDS if flags.watch_config in ("true", "1") else 0,
            certificate=flags.tls_key_file and (flags.tls_cert_file, flags.tls_key_file),
        )
    )
