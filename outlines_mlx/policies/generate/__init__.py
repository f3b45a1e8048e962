"""Writing an output token by token: reasoning first, then attempts at the answer."""

from .attempts import generate
from .thinking import think

__all__ = ["generate", "think"]
