"""Files as text, with the page and the box of each character."""

from .document import Document
from .reading import MOST_BYTES, parse_document, read_document

__all__ = ["MOST_BYTES", "Document", "parse_document", "read_document"]
