"""Run the server until it is told to stop, then drain."""

import asyncio
import gc
import logging
import signal
import socket

import uvicorn

from ovswap.app.asgi import build_app
from ovswap.app.listening import url_of
from ovswap.config.spec import Config
from ovswap.errors import ConfigError
from ovswap.runtime.core import Runtime

log = logging.getLogger("ovswap")

DRAIN_SECONDS = 30


def run_server(config: Config, listener: socket.socket) -> None:
    runtime = Runtime(config)
    settings = uvicorn.Config(
        build_app(runtime),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=75,
    )
    server = uvicorn.Server(settings)
    # Once it has drained, uvicorn raises the signal again, which would skip our own clean-up.
    for number in signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGBREAK", signal.SIGINT):
        signal.signal(number, server.handle_exit)
    try:
        listener.listen(settings.backlog)
    except OSError as error:
        raise ConfigError(f"cannot listen on {url_of(listener)}: {error.strerror}") from None
    gc.freeze()  # Collections need not walk the imported modules between two tokens.
    with asyncio.Runner(loop_factory=settings.get_loop_factory()) as runner:
        runner.run(_serve(server, runtime, listener))


async def _serve(server: uvicorn.Server, runtime: Runtime, listener: socket.socket) -> None:
    log.info("Listening on %s", url_of(listener))
    serving = asyncio.create_task(server.serve([listener]))
    async with runtime.running():
        while not (server.should_exit or serving.done()):
            await asyncio.wait([serving], timeout=0.2)
        if server.server_state.tasks:
            log.info("Finishing the running requests; press Ctrl-C again to cut them short")
        await asyncio.wait([serving], timeout=DRAIN_SECONDS)
    # With the workers gone, requests that are left end by themselves, with a proper error.
    if server.server_state.tasks:
        await asyncio.wait(server.server_state.tasks, timeout=1)
    server.force_exit = True
    await asyncio.wait([serving], timeout=1)
