"""HTTP itself: reading a body within its limit, streaming, and noticing a client that has left."""

import io
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar

import anyio
import pydantic
from backports import zstd
from fastapi import Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from . import limits
from .bodies import Body
from .errors import ApiError, as_api_error, invalid_body

Parsed = TypeVar("Parsed", bound=Body)


async def read_body(request: Request, kind: type[Parsed]) -> Parsed:
    # A web page can post any other type to a loopback address without the browser asking first.
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise ApiError("the body must be sent with Content-Type: application/json", status=415)
    _check_size(int(request.headers.get("content-length", 0)))
    data = bytearray()
    try:
        async for chunk in request.stream():
            data += chunk
            _check_size(len(data))
    except ClientDisconnect:
        raise ApiError("the body was cut short") from None
    encoding = request.headers.get("content-encoding", "identity").strip().lower()
    try:
        return await run_in_threadpool(lambda: kind.model_validate_json(_decoded(data, encoding)))
    except pydantic.ValidationError as error:
        raise invalid_body(error) from None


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
    _check_size(len(expanded))
    return expanded


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        message = f"the body is past the limit of {limits.BODY_BYTES:,} bytes"
        raise ApiError(message, status=413, code="body_too_large")


class Attended(Response):
    """Runs `respond` for as long as the client is there, and answers its errors."""

    def __init__(self, respond: Callable[[Send], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_when_gone() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            group.start_soon(cancel_when_gone)
            try:
                await self._respond(send)
            except Exception as error:
                await as_api_error(error).response()(scope, receive, send)
            group.cancel_scope.cancel()


async def send_json(send: Send, make: Callable[[], Any]) -> None:
    # The log-probabilities of a long prompt would hold up every other stream.
    data = await run_in_threadpool(lambda: _encoded(make()))
    await _start(send, {"content-type": "application/json", "content-length": str(len(data))})
    await send({"type": "http.response.body", "body": data})


async def send_events(send: Send, chunks: AsyncIterator[Any]) -> None:
    """Server-sent events. The status waits for the first, so that an early error gets its own."""

    async def event(data: bytes, more: bool = True) -> None:
        await send(
            {"type": "http.response.body", "body": b"data: %s\n\n" % data, "more_body": more}
        )

    first = _encoded(await anext(chunks))
    await _start(send, {"content-type": "text/event-stream", "cache-control": "no-cache"})
    await event(first)
    try:
        async for chunk in chunks:
            await event(_encoded(chunk))
    except Exception as error:
        await event(_encoded(as_api_error(error).body()))
    await event(b"[DONE]", more=False)


async def _start(send: Send, headers: dict[str, str]) -> None:
    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": raw})


def _encoded(value: Any) -> bytes:
    # ASCII, because some clients split a stream at Unicode's line separators too.
    return json.dumps(value, allow_nan=False, separators=(",", ":")).encode()
