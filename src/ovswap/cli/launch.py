"""Start the server, whichever kind of command line described it."""

import contextlib
import ipaddress
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ovswap.app.listening import check_certificate, listen
from ovswap.app.logs import start_logging
from ovswap.app.startup import obtain_models
from ovswap.config.spec import Config, ModelSpec

log = logging.getLogger("ovswap")


@dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    read_config: Callable[[], Config]
    addresses: Sequence[tuple[str, int]]
    grpc_addresses: Sequence[tuple[str, int]] = ()
    ollama_addresses: Sequence[tuple[str, int]] = ()
    essential: Sequence[ModelSpec] = ()
    """Models without which there is no point in starting."""
    poll_seconds: float = 0
    version_poll_seconds: float = 1
    certificate: tuple[Path, Path] | None = None
    log_file: Path | None = None


def launch(options: LaunchOptions) -> None:
    config = options.read_config()
    start_logging(config, options.log_file)
    if options.certificate:
        check_certificate(*options.certificate)
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(listen(*address)) for address in options.addresses]
        ollama = [stack.enter_context(listen(*address)) for address in options.ollama_addresses]
        # gRPC binds its own sockets, so these only fail early and show who could connect.
        with contextlib.ExitStack() as trial:
            grpc = [trial.enter_context(listen(*address)) for address in options.grpc_addresses]
            sockets = listeners + ollama + grpc
            bound = [ipaddress.ip_address(each.getsockname()[0]) for each in sockets]
        obtain_models(config, options.essential)
        has_keys = config.policy.api_keys or config.policy.admin_keys
        if not has_keys and not all(address.is_loopback for address in bound):
            log.warning("Other machines can reach this server, and no API key is set")
        from ovswap.app.server import run_server
        from ovswap.runtime.core import Runtime

        runtime = Runtime(
            config, options.read_config, options.poll_seconds, options.version_poll_seconds
        )
        run_server(runtime, listeners, options.grpc_addresses, options.certificate, ollama)
