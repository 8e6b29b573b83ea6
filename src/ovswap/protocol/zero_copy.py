"""What a worker tells the front about importing its blob without a copy of the weights."""

import msgspec

from ovswap.protocol.base import Property

PROOF_FILE = "zero-copy-proof.json"
"""The verdict of a trial, beside the blob that was tried."""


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
