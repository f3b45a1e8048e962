"""Starting and stopping: the socket and uvicorn."""

import contextlib
import ipaddress
import socket
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import uvicorn

from ..calibration import Calibration
from ..engine.device import WiredMemory
from ..fitting import Decider, Extractor
from ..model import Model
from . import limits
from .access import checked_origins, guards
from .app import Service, create_app
from .backend import Backend

# How long a client that has stopped reading can hold up the exit.
_SECONDS_TO_SHUT_DOWN = 5


class Server(uvicorn.Server):
    """Listens at `url` from the moment it is made, and runs once. Port 0 takes any free port."""

    def __init__(
        self,
        model: Model,
        *,
        host: str = "127.0.0.1",
        port: int = 8080,
        api_key: str | None = None,
        name: str | None = None,
        rank_fields: bool = True,
        decider: Decider | None = None,
        calibration: Calibration | None = None,
        extractor: Extractor | None = None,
        defaults: Mapping[str, Any] | None = None,
        allowed_origins: Sequence[str] = (),
        queue_size: int = limits.QUEUED_CHOICES,
        log_level: str = "info",
    ) -> None:
        if api_key is not None and (not api_key or api_key != api_key.strip()):
            raise ValueError("the API key must not be empty, nor begin or end with a space")
        self.name = name or model.mlx_tokenizer.name_or_path or "model"
        backend = Backend(
            model, self.name, rank_fields, decider, calibration, extractor, defaults or {}
        )
        origins = checked_origins(allowed_origins)
        self._worker, self._service = backend.worker, Service(backend, queue_size)
        self._listener = _listen(host, port)
        address, port = self._listener.getsockname()[:2]
        self.is_loopback = ipaddress.ip_address(address).is_loopback
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
        config = uvicorn.Config(
            create_app(self._service, guards(api_key, self.is_loopback), origins),
            lifespan="off",
            ws="none",
            log_level=log_level,
            timeout_graceful_shutdown=_SECONDS_TO_SHUT_DOWN,
        )
        super().__init__(config)

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        """Serve until a signal arrives or `should_exit` is set."""
        wired = WiredMemory()  # Or macOS would page the weights out between requests.
        try:
            super().run(sockets or [self._listener])
        finally:
            self._worker.settle()
            self._listener.close()
            del wired

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # First, or uvicorn would wait for every generation to run its course.
        self._service.stop()
        await super().shutdown(sockets)

    @contextlib.contextmanager
    def in_background(self) -> Iterator[str]:
        """Serve from another thread for the length of a `with` block. Gives the URL."""
        thread = threading.Thread(target=self.run, name="outlines-mlx server", daemon=True)
        thread.start()
        try:
            yield self.url
        finally:
            self.should_exit = True
            thread.join()


def _listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise ValueError(f"the port must be between 0 and 65535, not {port}")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address[:2], family=family)
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    # Connections inherit this. Without it each small chunk waits for the last to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(
    model: Model,
    *,
    host: str = "127.0.0.1",
    port: int = 8080,
    api_key: str | None = None,
    name: str | None = None,
    rank_fields: bool = True,
    decider: Decider | None = None,
    calibration: Calibration | None = None,
    extractor: Extractor | None = None,
    defaults: Mapping[str, Any] | None = None,
    allowed_origins: Sequence[str] = (),
) -> None:
    """Serve `model` as `name` until interrupted. Raises `OSError` if the address is not free.

    `rank_fields` is the default of that option for requests that do not set it. A `decider` answers
    its own questions, and it or a `calibration` says which answers are `accepted`. `defaults` has
    sampling options for requests that set none, and pages of `allowed_origins` may use the server.
    """
    server = Server(
        model,
        host=host,
        port=port,
        api_key=api_key,
        name=name,
        rank_fields=rank_fields,
        decider=decider,
        calibration=calibration,
        extractor=extractor,
        defaults=defaults,
        allowed_origins=allowed_origins,
    )
    if "*" in allowed_origins and api_key is None:
        print("Warning: there is no API key, so every web page may use it.", file=sys.stderr)
    if not server.is_loopback and api_key is None:
        print(f"Warning: there is no API key, so all who reach {host} may use it.", file=sys.stderr)
    print(f"Serving {server.name} at {server.url}/v1 (Ctrl+C stops it)", file=sys.stderr)
    with contextlib.suppress(KeyboardInterrupt):  # uvicorn raises it anew once it has shut down.
        server.run()
