"""HTTP itself: reading a body within its limits, streaming, and noticing a client that has left."""

import io
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Generic, TypeVar

import anyio
import pydantic
import pydantic_core
from backports import zstd
from fastapi import Request, Response
from fastapi.sse import format_sse_event
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from . import limits
from .bodies import Body
from .errors import ApiError, as_api_error, invalid_body
from .load import Load, Ticket

Parsed = TypeVar("Parsed", bound=Body)
# In JSON: an escaped backslash, an escaped pair of surrogates, or (as a group) a lone one.
_SURROGATES = re.compile(rb"(?i)\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w|(\\ud[89a-f][0-9a-f]{2})")
_PICTURE_DATA = re.compile(rb'(?:;base64,|"data": ?")[A-Za-z0-9+/=\\]*')


class CancellableResponse(Response, Generic[Parsed]):
    """Reads a body of this `kind`, and runs `respond` for as long as the client is there."""

    def __init__(
        self,
        load: Load,
        kind: type[Parsed],
        respond: Callable[[Parsed, Ticket, Send], Awaitable[None]],
        takes_pictures: bool,
    ) -> None:
        super().__init__()
        self._load, self._kind, self._respond = load, kind, respond
        self._most = limits.BODY_BYTES_WITH_PICTURES if takes_pictures else limits.BODY_BYTES

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_when_gone() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            try:
                with self._load.ticket() as ticket:
                    body = await _read_body(Request(scope, receive), self._kind, ticket, self._most)
                    group.start_soon(cancel_when_gone)
                    await self._respond(body, ticket, send)
            except Exception as error:
                await as_api_error(error).response(scope["path"])(scope, receive, send)
            group.cancel_scope.cancel()


async def _read_body(request: Request, kind: type[Parsed], ticket: Ticket, most: int) -> Parsed:
    # A web page can post any other type to a loopback address without the browser asking first.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise ApiError("the body must be sent with Content-Type: application/json", status=415)
    _check_size(int(request.headers.get("content-length", 0)), most)
    data = bytearray()
    try:
        with anyio.fail_after(limits.BODY_SECONDS):
            async for chunk in request.stream():
                data += chunk
                _check_size(len(data), most)
                ticket.hold_body(len(data))
    except ClientDisconnect:
        raise ApiError("the body was cut short") from None
    except TimeoutError:
        raise ApiError(f"the body took more than {limits.BODY_SECONDS} s", status=408) from None
    text = _decoded(data, request.headers.get("content-encoding", "identity").strip().lower())
    ticket.hold_body(len(text))
    try:
        return await ticket.prepare(lambda: _parsed(kind, text))
    except pydantic.ValidationError as error:
        raise invalid_body(error) from None


def _parsed(kind: type[Parsed], text: bytes | bytearray) -> Parsed:
    if len(text) > limits.BODY_BYTES:
        _check_size(len(_PICTURE_DATA.sub(b"", text)), limits.BODY_BYTES)
    if kind.has_history:  # Clients cut long results, even in the middle of a character.
        text = _SURROGATES.sub(lambda found: rb"\ufffd" if found[1] else found[0], text)
    return kind.model_validate_json(text)


def _decoded(data: bytearray, encoding: str) -> bytes | bytearray:
    """TypeSafe's client compresses long bodies. The limit on size holds for what they expand to."""
    if encoding == "identity":
        return data
    if encoding != "zstd":
        raise ApiError(f"the Content-Encoding must be zstd or none, not {encoding!r}", status=415)
    try:
        with zstd.ZstdFile(io.BytesIO(data)) as file:
            expanded = file.read(limits.BODY_BYTES + 1)
    except (zstd.ZstdError, EOFError) as error:
        raise ApiError(f"the body is not valid zstd: {error}") from None
    _check_size(len(expanded), limits.BODY_BYTES)
    return expanded


def _check_size(size: int, most: int) -> None:
    if size > most:
        message = f"the body is past the limit of {most:,} bytes"
        raise ApiError(message, status=413, code="body_too_large")


async def send_json(send: Send, data: bytes) -> None:
    await _start(send, {"content-type": "application/json", "content-length": str(len(data))})
    await send({"type": "http.response.body", "body": data})


async def send_events(
    send: Send, events: AsyncIterator[bytes], failure: Callable[[ApiError], bytes]
) -> None:
    """Server-sent events. The status waits for the first, so that an early error gets its own."""

    async def write(data: bytes, more: bool = True) -> None:
        await send({"type": "http.response.body", "body": data, "more_body": more})

    first = await anext(events)
    await _start(send, {"content-type": "text/event-stream", "cache-control": "no-cache"})
    await write(first)
    try:
        async for data in events:
            await write(data)
    except Exception as error:
        await write(failure(as_api_error(error)))
    await write(b"", more=False)


async def _start(send: Send, headers: dict[str, str]) -> None:
    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw})


def encoded(value: object) -> bytes:
    # ASCII, because some clients split a stream at Unicode's line separators too. Encoding holds
    # the GIL, and this is several times as fast as `json`.
    return pydantic_core.to_json(value, ensure_ascii=True, inf_nan_mode="null")


def server_sent(value: object, name: str | None = None) -> bytes:
    return format_sse_event(data_str=encoded(value).decode(), event=name)
