"""`x-quote`: strings that stand in a source, as llguidance's automaton of substrings."""

import functools
import json
from typing import Self

import regex

from ...results import sources
from ...tokens.notation import Delimiters

# A quote has something in it, and no whitespace at its ends.
TRIMMED = r"^\S(?:[\s\S]*\S)?$"
UNITS = {True: "words", "words": "words", "characters": "characters"}


class Quoting(str):
    """The keyword's value, with its source. As text it is the unit that a quote is made of."""

    source: str

    def __new__(cls, unit: str, source: str) -> Self:
        quoting = super().__new__(cls, unit)
        quoting.source = source
        return quoting

    @functools.cached_property
    def chunks(self) -> list[str]:
        return sources.units(self.source) if self == "words" else regex.findall(r"\X", self.source)

    def holds(self, text: str) -> bool:
        if self == "words":
            return bool(sources.word_spans(text, self.source))
        return text in self.source

    def terminal(self, delimiters: Delimiters) -> str:
        """Lark for every run of the chunks. It takes time and memory in proportion to them."""
        spelt = {chunk: delimiters.escaped(chunk) for chunk in set(self.chunks)}
        chunks = list(map(spelt.__getitem__, self.chunks))
        return f"%regex {json.dumps({'substring_chunks': chunks})}"
