"""Write messages to the pipe, and read them back.

A frame is a little-endian 32-bit length and then MessagePack: one order on the way to a worker,
a list of reports on the way back. An `Infer`'s buffers follow its frame as they are, and the frame
has their lengths in their place, so that nothing copies them but the pipe.
"""

import struct
from typing import Any

import msgspec

from ovswap.protocol.base import Cancel, JobFailed, Message, Outcome, Progress
from ovswap.protocol.classification import Classify
from ovswap.protocol.handlers import Handling, Postprocess, Postprocessed, Preprocess, Preprocessed
from ovswap.protocol.loading import (
    Fatal,
    Finish,
    Load,
    Loaded,
    LoadShared,
    Open,
    SharedLoaded,
    Started,
    UnloadShared,
)
from ovswap.protocol.media import Draw, Files, Sound, Speak
from ovswap.protocol.parking import Awake, Spill, Spilled, SpillFailed, Wake
from ovswap.protocol.retrieval import Encode, Encoded
from ovswap.protocol.storage import DiskSpaceReply, DiskSpaceRequest, FilesChanged
from ovswap.protocol.tensors import Infer, Inferred
from ovswap.protocol.text import Generate, Tokens
from ovswap.protocol.transcription import Transcribe, Transcript

FRAME_HEADER = struct.Struct("<I")
Order = (
    Open
    | Finish
    | Load
    | Generate
    | Encode
    | Classify
    | Transcribe
    | Speak
    | Draw
    | Infer
    | Preprocess
    | Postprocess
    | LoadShared
    | UnloadShared
    | Cancel
    | Spill
    | Wake
)
Report = (
    Started
    | Loaded
    | Progress
    | Tokens
    | Encoded
    | Transcript
    | Files
    | Sound
    | Inferred
    | Handling
    | Preprocessed
    | Postprocessed
    | SharedLoaded
    | Outcome
    | JobFailed
    | Awake
    | Spilled
    | SpillFailed
    | DiskSpaceRequest
    | FilesChanged
    | Fatal
)
decode_order = msgspec.msgpack.Decoder(Order | DiskSpaceReply).decode
decode_reports = msgspec.msgpack.Decoder(list[Report]).decode


def frame(content: Message | list[Report]) -> bytes:
    payload = msgspec.msgpack.encode(content)
    return FRAME_HEADER.pack(len(payload)) + payload


def frame_order(order: Message) -> list[Any]:
    if not isinstance(order, Infer):
        return [frame(order)]
    lengths = [len(buffer) for buffer in order.buffers]
    return [frame(msgspec.structs.replace(order, buffers=lengths)), *filter(len, order.buffers)]
