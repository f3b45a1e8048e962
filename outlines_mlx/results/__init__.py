"""What calls return: plain frozen values that need no model, tokenizer or MLX."""

from . import views  # noqa: F401  It registers the pages.
from .calls import ToolCall
from .completion import Completion
from .corpus import bits_per_byte, perplexity
from .decision import Answer, Decision
from .extraction import ExtractedField, Extraction
from .fields import Field
from .ranking import Candidate, Ranking
from .storage import from_dict
from .tokens import Alternative, Token, Usage

__all__ = [
    "Alternative",
    "Answer",
    "Candidate",
    "Completion",
    "Decision",
    "ExtractedField",
    "Extraction",
    "Field",
    "Ranking",
    "Token",
    "ToolCall",
    "Usage",
    "bits_per_byte",
    "from_dict",
    "perplexity",
]
