"""python -m ovswap.worker SPILL_FOLDER, with the front on standard input and output."""

import faulthandler
import os
import sys
import traceback
from pathlib import Path

from ovswap.protocol.loading import Fatal, Started
from ovswap.system import host
from ovswap.worker.channel import Channel
from ovswap.worker.failures import is_device_error, plain_message
from ovswap.worker.parking import ParkingError, open_parking


def main() -> None:
    host.die_with_parent()
    faulthandler.enable()
    channel = Channel()
    # OpenVINO would import its converter, which stays in the memory of a parked worker.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    loop = None
    try:
        # Imported late, so that a broken OpenVINO install is reported like any other failure.
        from ovswap.worker.loop import WorkerLoop
        from ovswap.worker.mapped.library import KernelsUnavailable, load_kernels

        kernels, kernels_problem = None, None
        try:
            kernels = load_kernels()
        except KernelsUnavailable as error:
            kernels_problem = str(error)
        parking, problem = None, None
        try:
            parking = open_parking(Path(sys.argv[1]))
        except ParkingError as error:
            problem = str(error)
        started = Started(parking_problem=problem, kernels=kernels, kernels_problem=kernels_problem)
        channel.send([started])
        loop = WorkerLoop(channel, parking)
        loop.run()
    except (EOFError, BrokenPipeError):
        os._exit(0)
    except Exception as error:
        traceback.print_exc()
        # A load fails for many reasons, but a model that has loaded seldom does.
        blames_device = loop is not None or is_device_error(error)
        channel.send([Fatal(cause=plain_message(error), may_be_device_fault=blames_device)])
    # Engines can hang or crash in their destructors.
    os._exit(1)


main()
