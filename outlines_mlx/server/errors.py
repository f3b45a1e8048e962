"""Errors in OpenAI's shape, or in Anthropic's on its routes."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import pydantic
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from ..errors import ConstraintError, ContextLengthError, PromptError, RejectedError
from .foreign_fields import INSTEAD

# The most specific first. Any other exception is the server's fault.
_CODES = {
    ContextLengthError: "context_length_exceeded",
    RejectedError: "no_valid_output",
    ConstraintError: "invalid_constraint",
    PromptError: "invalid_prompt",
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {404: "not_found_error", 413: "request_too_large", 500: "api_error"}
_LONGEST_MESSAGE = 1000

log = logging.getLogger("uvicorn.error")


class ApiError(Exception):
    """What the client is told. `param` is the field at fault."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code, self.headers = param, status, code, headers

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        details = {
            # It may quote the request, which may be huge or no valid Unicode.
            "message": str(self)[:_LONGEST_MESSAGE].encode(errors="replace").decode(),
            "type": _TYPES.get(self.status, kind),
            "param": self.param and self.param[:_LONGEST_MESSAGE],
            "code": self.code,
        }
        return {"error": details}

    def anthropic_body(self) -> dict[str, Any]:
        details = self.body()["error"]
        details["type"] = _ANTHROPIC_TYPES.get(min(self.status, 500), details["type"])
        return {"type": "error", "error": details | {"details": {"error_code": self.code}}}

    def response(self, path: str) -> JSONResponse:
        body = self.anthropic_body() if path.startswith("/v1/messages") else self.body()
        return JSONResponse(body, self.status, self.headers)


def as_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.detail, status=error.status_code, headers=error.headers)
    for kind, code in _CODES.items():
        if isinstance(error, kind):
            return ApiError(str(error), code=code)
    log.error("A request failed", exc_info=error)
    return ApiError(f"{type(error).__name__}: {error}", status=500)


@contextlib.contextmanager
def blaming(param: str) -> Iterator[None]:
    """Name `param` as the field at fault if the library refuses a prompt in the block."""
    try:
        yield
    except (ContextLengthError, PromptError) as error:
        raise ApiError(f"{param}: {error}", param, code=as_api_error(error).code) from None


def invalid_body(error: pydantic.ValidationError) -> ApiError:
    first = error.errors(include_input=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
    param = "".join(steps).removeprefix(".") or None
    if first["type"] == "extra_forbidden":
        hint = f"; use {INSTEAD[param]}" if param in INSTEAD else ""
        return ApiError(f"{param} is not supported{hint}", param, code="unsupported_parameter")
    return ApiError(f"{param or 'the body'}: {first['msg'].removeprefix('Value error, ')}", param)


def shutting_down() -> ApiError:
    return ApiError("the server is shutting down", status=503, code="shutting_down")
