"""What calls return: plain frozen values that need no model, tokenizer or MLX."""

from .completion import Candidate, Completion, Field, Ranking, from_dict
from .corpus import bits_per_byte, perplexity
from .tokens import Alternative, Token, Usage

__all__ = [
    "Alternative",
    "Candidate",
    "Completion",
    "Field",
    "Ranking",
    "Token",
    "Usage",
    "bits_per_byte",
    "from_dict",
    "perplexity",
]
