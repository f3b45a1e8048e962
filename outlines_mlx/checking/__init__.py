"""Testing and timing a model on this device: every fast path, against plain passes of mlx-lm."""

from .findings import Finding, examine
from .machine import describe

__all__ = ["Finding", "describe", "examine"]
