"""A server for OpenAI's and Anthropic's clients.

Each wire format (`chat`, `completions`, `responses`, `messages`) turns a request into a task. The
model's worker runs the policy in `answers` for each choice, and a `Reply` puts them together.
"""

try:
    import fastapi  # noqa: F401
    import prometheus_client  # noqa: F401
    import uvicorn  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"the server needs {error.name}: install the `server` extra of outlines-mlx "
        '(from a clone: pip install ".[server]")',
        name=error.name,
    ) from error

from .running import Server, serve

__all__ = ["Server", "serve"]
