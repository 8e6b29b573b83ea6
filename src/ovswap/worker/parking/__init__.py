"""Let a loaded model leave memory and come back without being loaded again.

A wrong answer is never acceptable and a slow one is, so any doubt raises `ParkingError`, and the
front then unloads the model instead. docs/parking.md explains the method and its rules.
"""

import platform
import sys
from pathlib import Path

from ovswap.worker.parking.base import Parking, ParkingError

__all__ = ["Parking", "ParkingError", "open_parking"]


def open_parking(folder: Path) -> Parking:
    """Set parking up, and test that it works here. Call after the imports and before a load."""
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        from ovswap.worker.parking.linux import LinuxParking

        return LinuxParking(folder)
    if sys.platform == "win32":
        from ovswap.worker.parking.windows import WindowsParking

        return WindowsParking()
    raise ParkingError("parking needs Windows, or Linux with glibc")
