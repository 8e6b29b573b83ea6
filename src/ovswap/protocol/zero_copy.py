"""What a worker tells the front about importing its blob without a copy of the weights."""

import re

import msgspec

from ovswap.protocol.base import Property

PROOF_FILE = "zero-copy-proof.json"
"""The verdict of a trial, beside the blob that was tried."""
ZERO_COPY_VARIABLE = "OV_GPU_ENABLE_ZERO_COPY_CACHE_LOAD"
"""The option is internal to OpenVINO, so it cannot be set as a property."""
_XE2 = 20


def is_xe2_or_later(architecture: str) -> bool:
    """By a GPU's `DEVICE_ARCHITECTURE`."""
    version = re.search(r"vendor=0x8086 arch=v(\d+)", architecture)
    return bool(version and int(version[1]) >= _XE2)


class ZeroCopyTrial(msgspec.Struct, frozen=True, kw_only=True):
    """All that another process needs to import a blob both ways."""

    blob: str
    device: str
    properties: dict[str, Property]


class ZeroCopyStatus(msgspec.Struct, frozen=True, kw_only=True):
    is_used: bool = False
    """The GPU reads the weights from the blob's mapping."""
    failure: str = ""
    """Why this load copied the weights, though it was meant not to."""
    due_trial: ZeroCopyTrial | None = None
