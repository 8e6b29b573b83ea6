"""serve"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ovswap.cli.logs import start_logging
from ovswap.cli.options import TrustOption, WeightsOption, size
from ovswap.config.api_keys import read_key_file
from ovswap.config.names import check_names_differ, parse_address, parse_model_argument
from ovswap.config.spec import Config, Conversion, ModelSpec
from ovswap.errors import ConfigError, OvswapError
from ovswap.store.inspection import inspect_model
from ovswap.store.repository import Repository

log = logging.getLogger("ovswap")


def serve(
    models: Annotated[
        list[str] | None, typer.Argument(help="Hub ids or folders, each optionally after NAME=.")
    ] = None,
    config: Annotated[Path | None, typer.Option(help="A config file.")] = None,
    listen: Annotated[str, typer.Option(envvar="OVSWAP_LISTEN", metavar="HOST:PORT")] = (
        "127.0.0.1:8080"
    ),
    memory_budget: Annotated[
        int | None, typer.Option(parser=size, metavar="SIZE", help="Such as 8GiB.")
    ] = None,
    max_resident: Annotated[
        int | None, typer.Option(min=1, help="Models in memory at once.")
    ] = None,
    api_key_file: Annotated[Path | None, typer.Option(help="Keys to accept, one a line.")] = None,
    device: Annotated[str | None, typer.Option(help="Override every model's device.")] = None,
    prewarm: Annotated[bool | None, typer.Option(help="Load and park models while idle.")] = None,
    weight_format: WeightsOption = None,
    trust_remote_code: TrustOption = False,
) -> None:
    """Serve models, pulling any that are missing."""
    from ovswap.app.listening import listen as claim
    from ovswap.config.native import read_config

    start_logging()
    if not (models or config):
        raise ConfigError("name a model to serve, or give --config FILE")
    how = Conversion(weight_format=weight_format, trust_remote_code=trust_remote_code)
    named = [replace(parse_model_argument(model), conversion=how) for model in models or ()]
    base = read_config(config) if config else Config()
    overrides: dict[str, Any] = {
        "memory_budget": memory_budget,
        "max_resident": max_resident,
        "prewarm": prewarm,
        "api_keys": api_key_file and base.policy.api_keys + read_key_file(api_key_file),
    }
    policy = replace(base.policy, **{k: v for k, v in overrides.items() if v is not None})
    specs = tuple(replace(spec, device=device or spec.device) for spec in (*base.models, *named))
    check_names_differ(specs)
    for warning in base.warnings:
        log.warning("%s", warning)
    with claim(*parse_address(listen)) as listener:
        repository = Repository.at(policy.repository)
        for spec in named:
            inspect_model(_obtain(spec, repository))
        for spec in base.models:
            try:
                _obtain(spec, repository)
            except OvswapError as error:
                log.error("%s: %s", spec.name, error)
        from ovswap.app.server import run_server

        run_server(Config(models=specs, policy=policy), listener)


def _obtain(spec: ModelSpec, repository: Repository) -> Path:
    if not repository.lacks(spec):
        return repository.locate(spec)
    from ovswap.store.pulling import pull

    return pull(spec, repository)
