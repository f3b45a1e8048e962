"""From a document of any length to a record whose values point into it."""

from .extraction import RecordReader
from .prompts import Examples, ExtractionWording, Prompts, Source
from .shapes import RecordType

__all__ = ["Examples", "ExtractionWording", "Prompts", "RecordReader", "RecordType", "Source"]
