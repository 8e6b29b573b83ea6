"""The `run` command."""

import contextlib
import subprocess
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from ovswap.chat.printable import printable
from ovswap.cli.chat import command as options
from ovswap.cli.chat.attachments import read_attachments
from ovswap.cli.chat.settings import Settings
from ovswap.cli.connection import KeyOption, NoServer, ServerError, ServerOption, checked, connected
from ovswap.cli.options import WeightsOption
from ovswap.cli.piped_input import with_piped_input
from ovswap.config import home
from ovswap.config.names import DEFAULT_ADDRESS
from ovswap.config.spec import WeightFormat
from ovswap.errors import NotFound, OvswapError, UnknownModel
from ovswap.store.progress import print_status, progress_line, step_in
from ovswap.store.repository import Repository
from ovswap.system import children, host

if TYPE_CHECKING:
    import httpx

_POLL_SECONDS = 0.2


def run(
    model: options.ModelArgument,
    prompt: options.PromptArgument = None,
    attach: options.AttachOption = None,
    system: options.SystemOption = None,
    max_tokens: options.MaxTokensOption = None,
    temperature: options.TemperatureOption = None,
    think: options.ThinkOption = None,
    reply_format: options.FormatOption = None,
    verbose: options.VerboseOption = None,
    weight_format: WeightsOption = None,
    server: ServerOption = DEFAULT_ADDRESS,
    api_key_file: KeyOption = None,
) -> None:
    """Chat with a model, first pulling it and starting a server if that is needed."""
    from ovswap.cli.chat.loop import Opening, converse

    settings = Settings.from_options(system, max_tokens, temperature, think, reply_format, verbose)
    opening = Opening(with_piped_input(prompt), prompt, read_attachments(attach))
    with contextlib.ExitStack() as stack:
        try:
            with connected(server, api_key_file) as http:
                name = _served_name(http, model, weight_format)
        except NoServer:
            if "://" in server:
                raise
            name = stack.enter_context(_own_server(model, weight_format, server, api_key_file))
        converse(name, opening, settings, server, api_key_file)


def _served_name(http: "httpx.Client", model: str, weight_format: str | None) -> str:
    """The running server's name for the model, which it is asked to pull if it lacks it."""
    from ovswap.store.short_names import resolve_model_argument

    if (name := _look_up(http, model)) and not weight_format:
        return name
    spec = resolve_model_argument(Repository.at(None), model)
    if spec.path:
        if name := _look_up(http, spec.name):
            return name
        raise OvswapError(
            f"the running server does not serve {spec.path}; add it to that server's config, or "
            "start another with --server PORT"
        )
    wanted = {"model": spec.source, "revision": spec.conversion.revision}
    return _pull_through(http, wanted | {"weight_format": weight_format})


def _look_up(http: "httpx.Client", model: str) -> str | None:
    """The server's full name for it. A short name that fits several models is an error."""
    try:
        return str(checked(http.get(f"/v1/models/{quote(model)}")).json()["id"])
    except ServerError as error:
        if error.code in (UnknownModel.code, NotFound.code):
            return None
        raise


def _pull_through(http: "httpx.Client", request: dict[str, str | None]) -> str:
    """Ctrl-C cancels the pull, unless someone else had begun it."""

    def pulls() -> dict[str, dict[str, Any]]:
        return {each["model"]: each for each in checked(http.get("/api/pulls")).json()["pulls"]}

    others = [name for name, each in pulls().items() if each["state"] == "pulling"]
    pull = checked(http.post("/api/pulls", json=request)).json()
    name = str(pull["model"])
    try:
        with progress_line() as report:
            while pull["state"] == "pulling":
                report(step_in(pull["step"]) or name, pull["percent"])
                time.sleep(_POLL_SECONDS)
                pull = pulls().get(name, {"state": "cancelled"})
    except KeyboardInterrupt:
        if name not in others:
            http.post(f"/api/pulls/cancel/{quote(name)}")
        raise
    if pull["state"] == "failed":
        raise OvswapError(printable(pull["step"]))
    if pull["state"] == "cancelled":
        raise OvswapError(f"the pull of {name} was cancelled at the server")
    return name


@contextlib.contextmanager
def _own_server(
    model: str, weight_format: WeightFormat | None, address: str, key_file: Path | None
) -> Iterator[str]:
    """Pull the model and run a server until the `with` ends. Gives the model's name."""
    from ovswap.store.pulling import pull
    from ovswap.store.short_names import resolve_model_argument

    spec = resolve_model_argument(store := Repository.at(None), model)
    pull(replace(spec, conversion=replace(spec.conversion, weight_format=weight_format)), store)
    log = home.cache_folder() / "run.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    arguments = ["serve", "--listen", address, "--no-prewarm"]
    arguments += ["--api-key-file", str(key_file)] if key_file else []
    arguments += ["--", model] if spec.name != spec.source else []
    print_status(f"Starting a server for this chat. Its log is {log}")
    with (
        log.open("wb") as output,
        subprocess.Popen(
            children.command("ovswap", *arguments),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            **host.DETACHED,
        ) as process,
        host.process_group(process.pid),
    ):
        while not _is_up(address):
            if process.poll() is not None:
                last = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise OvswapError(f"the server did not start: {last.removeprefix('ovswap: ')}")
            time.sleep(_POLL_SECONDS)
        try:
            yield spec.name
        finally:
            process.terminate()
            process.wait()


def _is_up(address: str) -> bool:
    with contextlib.suppress(NoServer), connected(address, None) as http:
        return http.get("/health").is_success
    return False
