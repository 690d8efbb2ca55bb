"""A request's body: find the model that it names, and send it on under the server's own name for that.

`model` may be the last thing in a body, so all of it must arrive first. A large one goes through a file.
"""

import asyncio
import mmap
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus
from typing import Any

import aiohttp
import msgspec
from aiohttp import web

from sparkserve.gateway.errors import ApiError
from sparkserve.gateway.options import MAX_BODY_BYTES, UPLOAD_SECONDS
from sparkserve.gateway.record import gateway_folder

_IN_MEMORY = 256 << 10
_MAX_FIELDS = 1000
_MAX_NAME = 1000
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
"""Checks the JSON, and leaves each value as a view of its bytes."""


@dataclass(frozen=True)
class Body:
    model: str | None
    stream: bool
    renamed: Callable[[str], tuple[Any, dict[str, str]]]
    """Takes the model's name, and gives the data to send with its headers. It may be called again."""


async def read_body(request: web.Request, cleanup: ExitStack) -> Body:
    if (request.content_length or 0) > MAX_BODY_BYTES:
        raise _too_large()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            if request.content_type == "multipart/form-data":
                return await _read_form(request, cleanup)
            return _parse_json(await _receive(request))
    except TimeoutError:
        message = f"The body did not arrive within {UPLOAD_SECONDS} s."
        raise ApiError(HTTPStatus.REQUEST_TIMEOUT, "slow-upload", message) from None
    except web.HTTPRequestEntityTooLarge:
        raise _too_large() from None
    except web.RequestPayloadError:
        raise _bad("it does not have the encoding that its headers state") from None


def _too_large() -> ApiError:
    message = f"The body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB."
    return ApiError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "body-too-large", message)


def _bad(why: str) -> ApiError:
    return ApiError(HTTPStatus.BAD_REQUEST, "bad-body", f"The body cannot be used: {why}.")


async def _receive(request: web.Request) -> bytes | mmap.mmap:
    with tempfile.SpooledTemporaryFile(_IN_MEMORY, dir=str(gateway_folder())) as spool:
        async for chunk in request.content.iter_any():
            if spool.tell() + len(chunk) > MAX_BODY_BYTES:
                raise _too_large()
            spool.write(chunk)
        size = spool.tell()
        spool.seek(0)
        return spool.read() if size <= _IN_MEMORY else mmap.mmap(spool.fileno(), 0, prot=mmap.PROT_READ)


def _parse_json(data: bytes | mmap.mmap) -> Body:
    try:
        fields = _FIELDS.decode(data or b"{}")
    except (msgspec.DecodeError, UnicodeDecodeError) as problem:
        raise _bad(f"it is not a JSON object ({problem})") from None
    except RecursionError:
        raise _bad("it is nested too deeply") from None
    finally:
        _let_go(data)
    if len(fields) > _MAX_FIELDS:
        raise _bad(f"it has more than {_MAX_FIELDS} fields")
    name = fields.get("model", msgspec.Raw(b"null"))
    try:
        model = msgspec.json.decode(memoryview(name)[:_MAX_NAME], type=str | None)
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise _bad(f"`model` must be a text of less than {_MAX_NAME} bytes") from None

    def renamed(name: str) -> tuple[Any, dict[str, str]]:
        parts = list(_json_parts({**fields, "model": msgspec.Raw(msgspec.json.encode(name))}))
        headers = {"Content-Type": "application/json", "Content-Length": str(sum(map(len, parts)))}
        return (b"".join(parts) if isinstance(data, bytes) else _in_pieces(parts, data)), headers

    return Body(model, fields.get("stream") == msgspec.Raw(b"true"), renamed)


def _json_parts(fields: dict[str, msgspec.Raw]) -> Iterator[memoryview]:
    for position, (name, value) in enumerate(fields.items()):
        yield memoryview((b"," if position else b"{") + msgspec.json.encode(name) + b":")
        yield memoryview(value)
    yield memoryview(b"}")


async def _in_pieces(parts: Sequence[memoryview], data: mmap.mmap) -> AsyncIterator[bytes]:
    for part in parts:
        for start in range(0, len(part), _IN_MEMORY):
            yield bytes(part[start : start + _IN_MEMORY])
            _let_go(data)


def _let_go(data: bytes | mmap.mmap) -> None:
    """Take a file's pages out of this process's memory. They are read again when needed."""
    if isinstance(data, mmap.mmap):
        data.madvise(mmap.MADV_DONTNEED)


async def _read_form(request: web.Request, cleanup: ExitStack) -> Body:
    """Read an upload, as the audio routes take one. aiohttp keeps its files on disk."""
    try:
        form = await request.post()
    except (ValueError, AssertionError, LookupError, aiohttp.http.HttpProcessingError) as problem:
        raise _bad(f"it is not a well-formed upload ({problem})") from None
    for value in form.values():
        if isinstance(value, web.FileField):
            cleanup.callback(value.file.close)

    def renamed(name: str) -> tuple[Any, dict[str, str]]:
        data = aiohttp.FormData({"model": name}, default_to_multipart=True)
        for key, value in form.items():
            if isinstance(value, web.FileField):
                data.add_field(
                    key, _blocks_of(value), filename=value.filename, content_type=value.content_type
                )
            elif key != "model":
                data.add_field(key, value)
        return data, {}

    model = form.get("model")
    return Body(model if isinstance(model, str) else None, form.get("stream") in ("true", "True"), renamed)


async def _blocks_of(upload: web.FileField) -> AsyncIterator[bytes]:
    upload.file.seek(0)
    for block in iter(partial(upload.file.read, _IN_MEMORY), b""):
        yield block
