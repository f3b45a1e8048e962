"""An OpenAI-compatible server.

Each wire format (`chat`, `completions`) turns a request into questions. One `worker` answers them
all with the policy in `answers`, and `replies` puts the answers together.
"""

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
