"""An OpenAI-compatible server. It translates requests, adds them to one loop, and presents them."""

try:
    import fastapi  # noqa: F401
    import uvicorn  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"the server needs {error.name}: install the `server` extra of outlines-mlx "
        '(from a clone: pip install ".[server]")',
        name=error.name,
    ) from error

from .running import Server, serve

__all__ = ["Server", "serve"]
