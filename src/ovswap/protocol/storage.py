"""Messages about the cache folders, whose contents and size only the front keeps track of.

A worker asks before it writes, so a reload takes effect without a word to those that are parked.
"""

from ovswap.protocol.base import Message


class DiskSpaceRequest(Message, frozen=True, kw_only=True):
    """Answered by `DiskSpaceReply`. Space that is granted is held until `FilesChanged`."""

    size: int
    for_conversation: bool


class DiskSpaceReply(Message, frozen=True, kw_only=True):
    """The worker waits for this, and sets aside any orders that come first."""

    is_granted: bool


class FilesChanged(Message, frozen=True, kw_only=True):
    """These files may have been written or removed. The front looks for itself."""

    paths: list[str]
