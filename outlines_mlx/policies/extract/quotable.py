"""What a model may quote from a window. It often tidies the case, and still means those words."""

from collections.abc import Callable

import regex

from ...results import sources
from ...results.sources import CharRange
from ..pointing import quote_sequels

_WORD = regex.compile(r"\p{L}[\p{L}'’]*")


class Quotable:
    """`source` has the text as it is, with capitalised words and in lower case, a line apart."""

    def __init__(self, text: str, offset: int) -> None:
        self._text, self._offset = text, offset
        cased = (_recased(text, change) for change in (str.capitalize, str.lower))
        self._versions = list(dict.fromkeys([text, *cased]))
        self.source = "\n".join(self._versions)

    def sequels(self, begun: str) -> list[str]:
        return next(filter(None, (quote_sequels(it, begun) for it in self._versions)), [])

    def find(self, quote: str) -> tuple[str, list[CharRange]]:
        """The quote in the text's own case, and its places in the document."""
        size, spans = len(self._text), sources.spans_of(quote, self.source)
        if spans and spans[0][0] > size:
            own = self._text[spans[0][0] % (size + 1) :]
            pairs = zip(quote, own, strict=False)
            quote = "".join(its if its.lower() == char.lower() else char for char, its in pairs)
            spans = sources.spans_of(quote, self.source)
        return quote, [(self._offset + a, self._offset + b) for a, b in spans if b <= size]


def _recased(text: str, change: Callable[[str], str]) -> str:
    """Of the same length, so a word stays as it is if its case would change that, as ß does."""
    return _WORD.sub(lambda it: new if len(new := change(it[0])) == len(it[0]) else it[0], text)
