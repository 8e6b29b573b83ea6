"""Pull a model that a reload has added, without slowing or swelling the front."""

import asyncio
import logging
from collections import deque

from ovswap.config.spec import ModelSpec
from ovswap.runtime.logbook import relay_output
from ovswap.store.repository import Repository
from ovswap.system import children, host

log = logging.getLogger("ovswap")


async def pull_in_subprocess(spec: ModelSpec, repository: Repository) -> None:
    conversion = spec.conversion
    arguments = ["pull", "--repository", str(conversion.into or repository.root)]
    arguments += ["--weight-format", conversion.weight_format] if conversion.weight_format else []
    arguments += ["--trust-remote-code"] if conversion.trust_remote_code else []
    arguments += ["--vocoder", conversion.vocoder, *(["--task", spec.task] if spec.task else [])]
    log.info("%s: pulling", spec.name)
    process = await asyncio.create_subprocess_exec(
        *children.command("ovswap", *arguments, "--", spec.source or str(spec.path)),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.DEVNULL,
        stderr=asyncio.subprocess.PIPE,
        env=children.environment(),
        **host.DETACHED,
    )
    assert process.stderr
    last: deque[str] = deque(maxlen=1)
    with host.process_group(process.pid):
        await relay_output(process.stderr, lambda: spec.name, last)
        if await process.wait():
            log.error("%s: %s", spec.name, "".join(last))
