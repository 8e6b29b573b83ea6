"""Read request bodies, with errors that name the field."""

import asyncio
import json
import re
import zlib
from typing import Any, TypeVar

import msgspec
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from ovswap.api.http.context import runtime_of
from ovswap.api.http.limits import HOLD, body_too_large, check_json_depth, check_json_size
from ovswap.errors import BadRequest

_ZLIB_OR_GZIP = 32 + zlib.MAX_WBITS
_INFLATED_PIECE = 1 << 20
_INFLATED = "ovswap.inflated"
"""A key in the ASGI scope, so that a body that is read twice is counted once."""
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_LONE_SURROGATE = re.compile(
    rb"""(?ix) \\ (?-i:u) d (?:
        [89ab][0-9a-f]{2} (?! \\ud[c-f] )                 # A first half that no second follows,
        | (?<! \\ud[89ab][0-9a-f]{2}\\ud ) [c-f][0-9a-f]{2}  # or a second that follows no first.
    )"""
)

_UPLOAD = re.compile(rb'(?i); *name="?file"? *$')
_REPEATED_FIELDS = ("timestamp_granularities",)
"""Lists that some clients send without the brackets."""

T = TypeVar("T")


class _FormParser(MultiPartParser):
    """Takes the `file` field for a file even without a filename. Starlette would make it text."""

    def on_headers_finished(self) -> None:
        part = self._current_part
        if part.content_disposition and _UPLOAD.search(part.content_disposition):
            part.content_disposition += b'; filename=""'
        super().on_headers_finished()


def is_form(request: Request) -> bool:
    return request.headers.get("content-type", "").lower().startswith("multipart/form-data")


async def read_fields(request: Request) -> dict[str, Any]:
    """From a GET's query, a multipart form (files as bytes) or JSON."""
    await request.body()  # Kept, in case the request is passed on.
    if request.method == "GET":
        return dict(request.query_params)
    if not is_form(request):
        return await read_json(request)
    fields: dict[str, Any] = {}
    try:
        form = await _FormParser(request.headers, request.stream()).parse()
    except (MultiPartException, ValueError, LookupError) as error:
        raise BadRequest(f"the form cannot be read: {error}") from None
    for key, value in form.multi_items():
        content = value if isinstance(value, str) else await value.read()
        name = key.removesuffix("[]")
        if name != key or (name in _REPEATED_FIELDS and len(form.getlist(key)) > 1):
            earlier = fields.get(name)
            fields[name] = [*earlier, content] if isinstance(earlier, list) else [content]
        else:
            fields[key] = content
    await form.close()
    return fields


async def read_json(request: Request) -> dict[str, Any]:
    """Whatever the content type, since `curl -d` calls everything a form."""
    fields = parse_json(await read_content(request))
    if not isinstance(fields, dict):
        raise BadRequest("the body should be a JSON object")
    return fields


async def read_content(request: Request) -> bytes:
    content = await request.body()
    if request.headers.get("content-encoding", "").lower() not in ("gzip", "deflate"):
        return content
    if _INFLATED not in request.scope:
        request.scope[_INFLATED] = await _inflate(request, content)
    inflated: bytes = request.scope[_INFLATED]
    return inflated


async def _inflate(request: Request, content: bytes) -> bytes:
    limit = runtime_of(request).policy.max_body_size
    inflater, pieces = zlib.decompressobj(_ZLIB_OR_GZIP), list[bytes]()
    try:
        while piece := await asyncio.to_thread(inflater.decompress, content, _INFLATED_PIECE):
            if len(pieces) * _INFLATED_PIECE + len(piece) > limit:
                raise body_too_large(limit)
            request.scope[HOLD](len(piece))
            pieces.append(piece)
            content = inflater.unconsumed_tail
    except zlib.error as error:
        raise BadRequest(f"the body cannot be decompressed: {error}") from None
    return b"".join(pieces)


def parse_json(content: bytes) -> Any:
    check_json_size(content)
    document = decode_json(content, object)
    check_json_depth(document)
    return document


def decode_json(content: bytes | memoryview, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(_json_text(content), type=shape)
    except msgspec.ValidationError as error:
        raise BadRequest(f"the body is not as expected: {error}") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadRequest(f"the body is not valid JSON: {error}") from None


def as_utf8_json(content: bytes) -> bytes:
    """The document as `decode_json` reads it, for a worker or another server to parse."""
    return _json_text(content).encode()


def parse_arguments(text: str) -> Any:
    """A tool call's arguments as an object. A model can write half of a surrogate pair as an
    escape, which no reply could then encode."""
    return json.loads(_json_text(text.encode()))


def _json_text(content: bytes | memoryview) -> str:
    """Half of a surrogate pair becomes U+FFFD. Clients leave one where they cut a text short, and
    refusing it would block that conversation for good."""
    encoding = json.detect_encoding(bytes(content[:4]))
    try:
        text = str(content, encoding)
    except UnicodeDecodeError as error:
        try:
            units = str(content, encoding, "surrogatepass").encode("utf-16", "surrogatepass")
        except UnicodeDecodeError:
            raise BadRequest(f"the body is not valid UTF-8, at byte {error.start}") from None
        text = units.decode("utf-16", "replace")
    if "\\" not in text or not _SURROGATE.search(text):
        return text
    # An escaped backslash begins no escape, so it is set aside as a byte that UTF-8 never has.
    repaired = _LONE_SURROGATE.sub("\ufffd".encode(), text.encode().replace(b"\\\\", b"\xff"))
    return repaired.replace(b"\xff", b"\\\\").decode()
