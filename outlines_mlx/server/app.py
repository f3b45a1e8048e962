"""The routes."""

import contextlib
import functools
import time
from collections.abc import Iterator, Sequence

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import Send

from ..errors import OutlinesMLXError
from .access import Guard
from .backend import Backend
from .bodies import DetokenizeBody, TokenizeBody
from .chat import ChatBody
from .completions import CompletionBody
from .deciding import DecisionReply, QuestionsBody
from .decisions import DecisionsBody
from .errors import ApiError, as_api_error
from .replies import Json, Reply, WireFormat
from .systemone import SystemOneBody
from .transport import Attended, read_body, send_events, send_json
from .worker import Worker


class Service:
    """What the routes do. A request's `model` is never read: one model is served, under `name`."""

    def __init__(self, backend: Backend, worker: Worker, name: str, queue_size: int) -> None:
        self._backend = backend
        self._worker = worker
        self._name = name
        self._queue_size = queue_size
        self._queued = 0
        self._started = int(time.time())

    async def chat_completions(self, request: Request) -> Response:
        return Attended(functools.partial(self._reply, await read_body(request, ChatBody)))

    async def completions(self, request: Request) -> Response:
        return Attended(functools.partial(self._reply, await read_body(request, CompletionBody)))

    async def _reply(self, body: WireFormat, send: Send) -> None:
        with self._places(body.choice_count):
            reply = await run_in_threadpool(Reply, self._backend, body, self._name)
            with self._worker.running(reply.requests) as feed:
                if body.stream:
                    await send_events(send, reply.chunks(feed))
                else:
                    await reply.wait(feed)
                    await send_json(send, reply.whole)

    async def decisions(self, request: Request) -> Response:
        return Attended(functools.partial(self._decide, await read_body(request, DecisionsBody)))

    async def system_one(self, request: Request) -> Response:
        return Attended(functools.partial(self._decide, await read_body(request, SystemOneBody)))

    async def _decide(self, body: QuestionsBody, send: Send) -> None:
        with self._places(min(len(body.asked()), self._queue_size)):
            reply = await run_in_threadpool(DecisionReply, self._backend, body, self._name)
            with self._worker.running(reply.requests) as feed:
                await reply.wait(feed)
                await send_json(send, reply.whole)

    @contextlib.contextmanager
    def _places(self, count: int) -> Iterator[None]:
        """Held from before a request is compiled until its reply is sent, to bound all its work."""
        if self._queued + count > self._queue_size:
            raise ApiError(
                f"the queue holds {self._queued:,} choices of {self._queue_size:,}, "
                f"and has no room for {count:,} more; try again shortly",
                status=429,
                code="queue_full",
                headers={"Retry-After": "1"},
            )
        self._queued += count
        try:
            yield
        finally:
            self._queued -= count

    async def health(self) -> Json:
        return {"status": "ok", "queued_choices": self._queued, "jobs": len(self._worker)}

    async def models(self) -> Json:
        date = time.strftime("%Y-%m-%d", time.gmtime(self._started))
        card = {"name": self._name, "description": "Served by outlines-mlx", "release_date": date}
        # OpenAI's clients read `data`, and TypeSafe's `models`.
        return {"object": "list", "data": [await self.model()], "models": [card]}

    async def model(self) -> Json:
        return {
            "id": self._name,
            "object": "model",
            "created": self._started,
            "owned_by": "outlines-mlx",
            "max_model_len": self._backend.context_length,
        }

    async def tokenizer_info(self) -> Json:
        return self._backend.tokenizer_info()

    async def tokenize(self, request: Request) -> Json:
        body, backend = await read_body(request, TokenizeBody), self._backend
        tokens = await run_in_threadpool(backend.tokenize, body.prompt, body.add_special_tokens)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": backend.context_length}

    async def detokenize(self, request: Request) -> Json:
        body = await read_body(request, DetokenizeBody)
        return {"prompt": await run_in_threadpool(self._backend.detokenize, body.tokens)}


def create_app(service: Service, guards: Sequence[Guard]) -> FastAPI:
    guarded = APIRouter(dependencies=[Depends(guard) for guard in guards])
    guarded.post("/v1/chat/completions")(service.chat_completions)
    guarded.post("/v1/completions")(service.completions)
    guarded.post("/v1/decisions")(service.decisions)
    guarded.post("/v1/systemone")(service.system_one)
    guarded.get("/v1/models")(service.models)
    guarded.get("/v1/models/{name:path}")(service.model)
    guarded.get("/tokenizer_info")(service.tokenizer_info)
    guarded.post("/tokenize")(service.tokenize)
    guarded.post("/detokenize")(service.detokenize)

    app = FastAPI(openapi_url=None)
    app.get("/health")(service.health)
    app.include_router(guarded)
    for kind in (ApiError, HTTPException, OutlinesMLXError, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        detail = f"{error.detail}: {request.method} {request.url.path}"
        if request.url.path in ("/chat/completions", "/completions", "/decisions", "/models"):
            detail += "; the client's base URL must end in /v1"
        error = HTTPException(error.status_code, detail, error.headers)
    return as_api_error(error).response()
