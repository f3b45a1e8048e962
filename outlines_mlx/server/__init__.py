"""An OpenAI-compatible server.

Each wire format (`chat`, `completions`, `responses`) turns a request into questions. The model's
worker answers them all with the policy in `answers`, and a `Reply` puts the answers together.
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
