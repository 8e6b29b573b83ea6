"""Conversations that were stored in format version 1."""

import struct
import zlib

import msgspec
import numpy as np
import pytest

from ovswap.protocol.loading import Load, Storage, TextEngineOptions
from ovswap.worker.text.decoding.cache import CacheScope
from ovswap.worker.text.stored import segments
from ovswap.worker.text.stored.block_files import Damaged
from ovswap.worker.text.stored.segments import Header, OlderConversations


def write(home, name, tokens, version=1, parent=None, start=0):
    """Each token's value is the token itself."""
    header = msgspec.msgpack.encode(Header(version, parent, start, tokens, [("key", 1, 1)]))
    parts = [header, np.array(tokens, np.float16).tobytes()]
    checked = b"".join(part + struct.pack("<I", zlib.crc32(part)) for part in parts)
    (home / "anyone").mkdir(exist_ok=True)
    (home / "anyone" / name).write_bytes(struct.pack("<I", len(header)) + checked)
    return home / "anyone" / name


def restore(home, tokens, device="CPU", boundary=None, first_position=0):
    storage = Storage(compiled="", view="", conversations=str(home))
    tuning = TextEngineOptions(max_batched_tokens=2)
    order = Load(
        path="", engine="paged", device=device, kv_tokens=0, storage=storage, tuning=tuning
    )
    order = msgspec.structs.replace(order, short_rope_length=boundary)
    chain = OlderConversations(order).longest_prefix(CacheScope("", first_position), tokens)
    values = np.empty((1, chain.length, 1), np.float16)
    chain.read(0, values)
    return values.ravel().tolist()


@pytest.mark.parametrize(
    ("version", "device", "boundary", "trusted"),
    [(1, "CPU", None, 8), (1, "CPU", 5, 3), (1, "GPU", None, 0), (2, "CPU", None, 0)],
)
def test_files_are_used_as_far_as_they_are_trusted(home, version, device, boundary, trusted):
    file = write(home, "a.kv", list(range(8)), version)
    assert restore(home, list(range(9)), device, boundary) == list(range(trusted))
    assert file.exists() == bool(trusted)


def test_nothing_is_restored_under_the_long_scaling(home):
    file = write(home, "a.kv", [1, 2, 3])
    assert restore(home, [1, 2, 3], first_position=5) == [] and file.exists()


def test_the_longest_branch_is_found(home):
    write(home, "root.kv", [1, 2, 3, 4])
    write(home, "on.kv", [5, 6], parent="root.kv", start=4)
    write(home, "branch.kv", [7, 8, 9], parent="root.kv", start=2)
    assert restore(home, [1, 2, 3, 4, 5, 0]) == [1, 2, 3, 4, 5]
    assert restore(home, [1, 2, 7, 8, 9, 9]) == [1, 2, 7, 8, 9]
    assert restore(home, [1, 2, 3, 7]) == [1, 2, 3]


def test_a_damaged_file_is_removed(home):
    file = write(home, "a.kv", [1, 2, 3])
    file.write_bytes(file.read_bytes()[:-5] + bytes(5))
    with pytest.raises(Damaged):
        restore(home, [1, 2, 3])
    assert not file.exists()


def test_a_prompt_is_compared_with_only_a_few_of_many(home, monkeypatch):
    for number in range(200):
        write(home, f"{number}.kv", [1, number, 3])
    compared, compare = [], segments.common_length
    monkeypatch.setattr(segments, "common_length", lambda *a: compared.append(a) or compare(*a))
    assert restore(home, [1, 77, 4]) == [1, 77]
    assert len(compared) < 10
