"""Operating system calls, with the same names on every platform."""

import sys

if sys.platform == "win32":
    from ovswap.system import windows as host
else:
    from ovswap.system import posix as host

__all__ = ["host"]
