"""Ask OpenVINO something in a process of its own, which a bad driver or file may crash or hang."""

import asyncio

from ovswap.system import children, host


class ProbeFailed(Exception):
    pass


async def run_probe(module: str, seconds: float, question: bytes = b"") -> bytes:
    probe = await asyncio.create_subprocess_exec(
        *children.command(module),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        env=children.environment(),
        **host.DETACHED,
    )
    host.adopt(probe.pid)
    try:
        output, errors = await asyncio.wait_for(probe.communicate(question), seconds)
    except TimeoutError:
        raise ProbeFailed(f"no answer in {seconds:g} s") from None
    finally:
        if probe.returncode is None:
            probe.kill()
            await probe.wait()
    if probe.returncode:
        last_line = errors.decode(errors="replace").strip().rpartition("\n")[2]
        raise ProbeFailed(f"the probe {host.describe_exit(probe.returncode)}: {last_line}")
    return output
