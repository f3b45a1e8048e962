"""The libraries of the extra `fit`, imported on first use."""

import importlib
from types import ModuleType


def library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"to fit, calibrate or evaluate, install the extra outlines-mlx[fit] ({error})"
        ) from error
