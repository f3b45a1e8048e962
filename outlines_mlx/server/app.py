"""The routes."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Send

from ..engine import protocol
from ..engine.worker import OutputQueue
from ..errors import OutlinesMLXError
from ..results import Token
from ..results.calls import Thought
from .access import Guard
from .backend import Backend
from .bodies import Body
from .chat import ChatBody
from .completions import CompletionBody
from .deciding import DecisionReply, QuestionsBody
from .decisions import DecisionsBody
from .errors import ApiError, as_api_error, shutting_down
from .extracting import ExtractBody, ExtractionReply
from .figures import Json
from .load import Load, Ticket
from .messages import MessagesBody
from .metrics import Metrics
from .replies import Reply, WireFormat
from .rerank import RerankBody, RerankReply
from .responses import ResponsesBody
from .systemone import SystemOneBody
from .tokenizing import DetokenizeBody, TokenizeBody
from .transport import CancellableResponse, Parsed, encoded, send_events, send_json


class Service:
    """What the routes do. A request's `model` is never read: one model is served."""

    def __init__(self, backend: Backend, queue_size: int) -> None:
        self.load = Load(queue_size)
        self.metrics = Metrics(backend.worker.__len__, lambda: self.load.choices.used)
        self.reads_pictures = backend.encoder.reads_pictures
        self._backend = backend
        self._setting_up = asyncio.Lock()
        self._name = backend.name
        self._output_queues: set[OutputQueue] = set()
        self._is_stopping = False
        self._started = int(time.time())

    def stop(self) -> None:
        """End every open request. Call it on the event loop."""
        self._is_stopping = True
        for outputs in self._output_queues:
            outputs.put(0, shutting_down())

    async def generate(self, body: WireFormat, ticket: Ticket, send: Send) -> None:
        start = time.perf_counter()
        ticket.hold_choices(body.choice_count)
        await self._admit(body, ticket)
        reply = await ticket.prepare(lambda: body.with_defaults(self._backend).reply(self._backend))
        ticket.hold_scores(reply.size)
        await self._results(reply.setup)
        with self._running(reply.requests) as outputs:
            if body.stream:
                await send_events(send, self._stream(reply, outputs, ticket, start), reply.failure)
                return
            async for _ in reply.events(outputs):
                pass
        self.metrics.count_tokens(*reply.usage()[:3])
        await send_json(send, await ticket.present(lambda: encoded(reply.whole())))

    async def _stream(
        self, reply: Reply, outputs: OutputQueue, ticket: Ticket, start: float
    ) -> AsyncIterator[bytes]:
        has_begun = False
        async for index, event in reply.events(outputs):
            is_token = isinstance(event, Token | Thought)
            if is_token and not has_begun:
                has_begun = True
                self.metrics.first_token.observe(time.perf_counter() - start)
            write = functools.partial(reply.streamed, index, event)
            # Other events can take long: an echo has the scores of a whole prompt.
            is_quick = is_token or not ticket.has_large_reply
            if data := write() if is_quick else await ticket.present(write):
                yield data
        self.metrics.count_tokens(*reply.usage()[:3])

    async def decide(self, body: QuestionsBody, ticket: Ticket, send: Send) -> None:
        ticket.hold_choices(min(len(body.asked()), self.load.choices.most))
        ticket.hold_pictures(body.picture_count)
        reply = await ticket.prepare(lambda: DecisionReply(self._backend, body))
        await self._results(reply.setup)
        decisions = await self._results(reply.requests)
        for usage in (each.usage for each in decisions):
            self.metrics.count_tokens(usage.prompt_tokens, usage.cached_tokens, 0)
        await send_json(send, await ticket.present(lambda: encoded(reply.whole(decisions))))

    async def extract(self, body: ExtractBody, ticket: Ticket, send: Send) -> None:
        ticket.hold_choices(1)
        ticket.hold_pictures(body.picture_count)
        reply = await ticket.prepare(lambda: ExtractionReply(self._backend, body))
        (result,) = await self._results(reply.requests)
        usage = result.usage
        self.metrics.count_tokens(usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
        await send_json(send, await ticket.present(lambda: encoded(reply.whole(result))))

    async def rerank(self, body: RerankBody, ticket: Ticket, send: Send) -> None:
        ticket.hold_choices(min(len(body.documents), self.load.choices.most))
        reply = await ticket.prepare(lambda: RerankReply(self._backend, body))
        await self._results(reply.setup)
        logprobs = await self._results(reply.requests)
        self.metrics.count_tokens(reply.tokens, 0, 0)
        await send_json(send, await ticket.present(lambda: encoded(reply.whole(logprobs))))

    async def convert(
        self, body: TokenizeBody | DetokenizeBody | MessagesBody, ticket: Ticket, send: Send
    ) -> None:
        ticket.hold_choices(1)
        await self._admit(body, ticket)
        await send_json(send, await ticket.prepare(lambda: encoded(body.converted(self._backend))))

    async def _admit(self, body: Body, ticket: Ticket) -> None:
        """The first request with tools may have to ask the model for its format, as a job."""
        ticket.hold_pictures(await ticket.prepare(lambda: body.picture_count))
        if body.has_tools:
            async with self._setting_up:
                await self._results(self._backend.toolbox.setup())

    async def _results(self, requests: Sequence[protocol.Request]) -> list[Any]:
        if not requests:
            return []
        with self._running(requests) as outputs:
            return await outputs.results()

    @contextlib.contextmanager
    def _running(self, requests: Sequence[protocol.Request]) -> Iterator[OutputQueue]:
        if self._is_stopping:
            raise shutting_down()
        with self._backend.worker.running(requests) as outputs:
            self._output_queues.add(outputs)
            try:
                yield outputs
            finally:
                self._output_queues.remove(outputs)

    async def health(self) -> Json:
        jobs = len(self._backend.worker)
        return {"status": "ok", "queued_choices": self.load.choices.used, "jobs": jobs}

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


def create_app(service: Service, guards: Sequence[Guard], origins: Sequence[str] = ()) -> FastAPI:
    guarded = APIRouter(dependencies=[Depends(guard) for guard in guards])

    def post(
        path: str, kind: type[Parsed], respond: Callable[[Parsed, Ticket, Send], Awaitable[None]]
    ) -> None:
        async def endpoint() -> Response:
            return CancellableResponse(service.load, kind, respond, service.reads_pictures)

        guarded.post(path)(endpoint)

    post("/v1/chat/completions", ChatBody, service.generate)
    post("/v1/completions", CompletionBody, service.generate)
    post("/v1/responses", ResponsesBody, service.generate)
    post("/v1/messages", MessagesBody, service.generate)
    post("/v1/messages/count_tokens", MessagesBody, service.convert)
    for version in ("/v1", "/v2", ""):  # Cohere's clients, llama.cpp and vLLM have all three.
        post(f"{version}/rerank", RerankBody, service.rerank)
    post("/v1/decisions", DecisionsBody, service.decide)
    post("/v1/systemone", SystemOneBody, service.decide)
    post("/v1/extract", ExtractBody, service.extract)
    post("/tokenize", TokenizeBody, service.convert)
    post("/detokenize", DetokenizeBody, service.convert)
    guarded.get("/v1/models")(service.models)
    guarded.get("/v1/models/{name:path}")(service.model)
    guarded.get("/tokenizer_info")(service.tokenizer_info)
    guarded.get("/metrics")(service.metrics.page)
    routes = [
        *(each.path_format for each in guarded.routes if isinstance(each, APIRoute)),
        "/health",
    ]

    app = FastAPI(openapi_url=None)
    app.get("/health")(service.health)
    app.include_router(guarded)
    for kind in (ApiError, HTTPException, OutlinesMLXError, Exception):
        app.add_exception_handler(kind, functools.partial(_error_response, routes))
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Retry-After"],
        )
    app.add_middleware(service.metrics.watching, routes=routes)
    return app


async def _error_response(routes: Sequence[str], request: Request, error: Exception) -> Response:
    path = request.url.path
    if isinstance(error, HTTPException):
        detail = f"{error.detail}: {request.method} {path}"
        if request.method == "OPTIONS":
            detail += "; a web page needs its origin in --allowed-origin"
        elif f"/v1{path}" in routes:
            detail += "; the client's base URL must end in /v1"
        elif path.startswith("/v1/v"):
            detail += "; this client's base URL must not end in /v1"
        if error.status_code == 404:
            detail += f"; the routes are {', '.join(routes)}"
        error = HTTPException(error.status_code, detail, error.headers)
    return as_api_error(error).response(path)
