"""From a document of any length to a record whose values point into it."""

from .extraction import Extractor
from .prompts import Examples, ExtractionWording, Prompts, Source
from .shapes import RecordType

__all__ = ["Examples", "ExtractionWording", "Extractor", "Prompts", "RecordType", "Source"]
