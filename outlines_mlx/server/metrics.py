"""Prometheus metrics. Each server has its own, so that a process can have several."""

import time
from collections.abc import Callable, Collection

import prometheus_client as prometheus
from fastapi import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
# nginx's status for a client that has left before its reply.
_CLIENT_GONE = 499


class Metrics:
    def __init__(self, jobs: Callable[[], int], queued_choices: Callable[[], int]) -> None:
        self._registry = registry = prometheus.CollectorRegistry()

        def counter(name: str, about: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(name, about, labels, "outlines_mlx", registry=registry)

        def histogram(name: str, about: str, *labels: str) -> prometheus.Histogram:
            return prometheus.Histogram(
                name, about, labels, "outlines_mlx", registry=registry, buckets=_SECONDS
            )

        def gauge(name: str, about: str, read: Callable[[], int]) -> None:
            prometheus.Gauge(name, about, (), "outlines_mlx", registry=registry).set_function(read)

        self._requests = counter("requests", "Requests that have ended.", "route", "status")
        self._duration = histogram("request_seconds", "From a request to its end.", "route")
        self.first_token = histogram("first_token_seconds", "Until a stream has its first token.")
        self._read = counter("prompt_tokens", "Tokens of the prompts of finished requests.")
        self._cached = counter("cached_tokens", "Prompt tokens that the prefix cache had.")
        self._written = counter("generated_tokens", "Tokens written for finished requests.")
        gauge("jobs", "Jobs that are running or waiting.", jobs)
        gauge("queued_choices", "Choices of all open requests.", queued_choices)

    def count_tokens(self, read: int, cached: int, written: int) -> None:
        self._read.inc(read)
        self._cached.inc(cached)
        self._written.inc(written)

    async def page(self) -> Response:
        text = prometheus.generate_latest(self._registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_PLAIN_0_0_4)

    def watching(self, app: ASGIApp, routes: Collection[str]) -> ASGIApp:
        """Middleware. Paths other than `routes` share a label, since clients make them up."""

        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            status, start = _CLIENT_GONE, time.perf_counter()

            async def noting_status(message: Message) -> None:
                nonlocal status
                status = message.get("status", status)
                await send(message)

            try:
                await app(scope, receive, noting_status)
            except Exception:
                status = 500
                raise
            finally:
                route = scope["path"] if scope["path"] in routes else "other"
                self._requests.labels(route, status).inc()
                self._duration.labels(route).observe(time.perf_counter() - start)

        return watched
