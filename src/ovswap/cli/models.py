"""The `pull`, `list` and `rm` commands."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from ovswap.chat.printable import printable
from ovswap.cli.options import JsonOption, TrustOption, WeightsOption, complete_model, print_table
from ovswap.config.names import parse_model_argument
from ovswap.config.quantities import format_size
from ovswap.config.spec import Conversion
from ovswap.errors import ConfigError, StoreError
from ovswap.protocol.base import Task
from ovswap.store.files import folder_bytes
from ovswap.store.progress import print_status
from ovswap.store.records import read_record
from ovswap.store.repository import Repository
from ovswap.system import host

RepositoryOption = Annotated[
    Path | None, typer.Option(help="A folder of models to use instead of ovswap's own.")
]


def pull(
    model: Annotated[str, typer.Argument(help="A hub id or address, a folder or a GGUF file.")],
    weight_format: WeightsOption = None,
    trust_remote_code: TrustOption = False,
    vocoder: Annotated[str, typer.Option(help="For a SpeechT5 model.")] = Conversion.vocoder,
    task: Annotated[Task | None, typer.Option(help="If the files do not say.")] = None,
    device: Annotated[str | None, typer.Option(help="Choose the weight format for it.")] = None,
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    again: Annotated[bool, typer.Option("--again", help="Replace the stored copy.")] = False,
    beside: Annotated[
        bool,
        typer.Option("--beside", help="Keep the stored copy, and add this format or revision."),
    ] = False,
    repository: RepositoryOption = None,
    cached: Annotated[bool, typer.Option("--cached", hidden=True)] = False,
) -> None:
    """Download a model, converting it to OpenVINO IR if it needs that."""
    from ovswap.store import pulling, voice_files

    spec = parse_model_argument(model)
    if revision and spec.path:
        raise ConfigError(f"--revision needs a hub id, and {spec.path} is on this machine")
    if again and beside:
        raise ConfigError("--again replaces the stored copy and --beside keeps it; give only one")
    conversion = Conversion(
        weight_format=weight_format,
        trust_remote_code=trust_remote_code,
        vocoder=vocoder,
        revision=revision or spec.conversion.revision,
        is_cached=cached,  # A server is converting one of its library's models.
    )
    spec = replace(spec, conversion=conversion, task=task, device=device)
    folder = pulling.pull(spec, Repository.at(repository), again=again, beside=beside)
    if facts := pulling.check_usable(spec, folder):
        voice_files.prepare_to_speak(facts.voice)
    print(folder)


def list_models(as_json: JsonOption = False, repository: RepositoryOption = None) -> None:
    """List the models that have been pulled."""
    store = Repository.at(repository)
    models = [
        {
            "id": model_id,
            "bytes": folder_bytes(folder),
            "weight_format": read_record(folder).get("weight_format"),
            "path": str(folder),
        }
        for model_id, folder in store.folders().items()
    ]
    if as_json:
        print(json.dumps({"models": models}, indent=2))
    else:
        rows = [(m["id"], format_size(int(m["bytes"] or 0)), m["weight_format"]) for m in models]
        print_table(("MODEL", "SIZE", "WEIGHTS"), rows)


def remove(
    model: Annotated[str, typer.Argument(autocompletion=complete_model)],
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask, even if it is served.")] = False,
    repository: RepositoryOption = None,
) -> None:
    """Delete a pulled model."""
    from ovswap.store.claims import claims_on

    store = Repository.at(repository)
    store.check_removable(model)
    claims = claims_on(folder := store.folder(model))
    for each in claims:
        print_status(printable(f"A server (process {each.pid}) is serving {model} as {each.name}"))
    if claims and not yes:
        if host.has_keyboard():
            typer.confirm("Remove it?", abort=True)
        elif any(each.is_listed for each in claims):
            raise StoreError("take it out of that server's config first, or add --yes")
    left = store.remove(model)
    print(f"Removed {model}")
    if left:
        print_status(printable(f"Your own files are still in {folder}: {', '.join(left[:20])}"))
