"""Everything the library raises or warns on purpose."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any


class OutlinesMLXError(Exception):
    """Base of the library's errors.

    When a row of a batch fails, `index` is its position and `results` holds every row's result,
    with errors in the places of those that failed.
    """

    index: int | None = None
    results: Sequence[Any] = ()


class LoadError(OutlinesMLXError):
    """The model or its tokenizer cannot be loaded."""


class PromptError(OutlinesMLXError, ValueError):
    """The prompt is empty or malformed, or the chat template refuses it."""


class ContextLengthError(OutlinesMLXError, ValueError):
    """The input does not fit in the model's context."""


class ConstraintError(OutlinesMLXError, ValueError):
    """The constraint is malformed, unsupported, too large or impossible to satisfy."""


class NumericalError(OutlinesMLXError, ArithmeticError):
    """The logits are no distribution: they hold NaN, or no legal token has any probability."""


class OutOfMemoryError(OutlinesMLXError, MemoryError):
    """A row does not fit in the device's memory, even alone."""


class _OutputError(OutlinesMLXError):
    # The completion is a `Completion`. Results raise these errors, so that cannot be imported here.
    def __init__(self, message: str, completion: Any) -> None:
        super().__init__(message)
        self.completion = completion

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.completion), self.__dict__


class TruncatedError(_OutputError):
    """Constrained output was cut short and has no value. `completion` holds what was written."""


class RejectedError(_OutputError, ConstraintError):
    """Every attempt failed a check that no mask can express. `completion` is the last one."""


class TruncationWarning(UserWarning):
    """A call that returns text returned constrained output that was cut short."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the caller's line, however deep in this package and in Outlines the call is."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in (__package__, "outlines"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
