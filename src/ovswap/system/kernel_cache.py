"""The size of oneDNN's cache of kernels, which only the environment can set.

Unbounded, the cache grows a parked worker with every prompt length. On a GPU, though,
each miss compiles a kernel again. A spare worker does not know its device yet, so it starts with
the bound. oneDNN reads the variable when it makes its first kernel.
"""

import os

_CAPACITY = "ONEDNN_PRIMITIVE_CACHE_CAPACITY"
_IS_OURS = "OVSWAP_BOUNDED_KERNEL_CACHE"


def limit_variables() -> dict[str, str]:
    """Variables for a worker that may be parked. A capacity that the user has set stays."""
    return {} if _CAPACITY in os.environ else {_CAPACITY: "16", _IS_OURS: "1"}


def remove_limit() -> None:
    """Undo `limit_variables` in a GPU's or NPU's worker. Call before it compiles anything."""
    if os.environ.pop(_IS_OURS, None):
        del os.environ[_CAPACITY]
