"""A BYTES tensor in binary form: each element follows its little-endian 32-bit length."""

from collections.abc import Iterable


def join_strings(strings: Iterable[bytes]) -> bytes:
    return b"".join(len(each).to_bytes(4, "little") + each for each in strings)


def split_strings(content: bytes | bytearray | memoryview, count: int) -> list[bytes]:
    strings, at = list[bytes](), 0
    while at < len(content) and len(strings) < count:
        end = at + 4 + int.from_bytes(content[at : at + 4], "little")
        strings.append(bytes(content[at + 4 : end]))
        at = end
    if at != len(content) or len(strings) != count:
        raise ValueError(f"expected {count} strings, each after its 4-byte little-endian length")
    return strings
