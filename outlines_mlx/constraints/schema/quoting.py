"""`x-quote`: strings that stand in a source, as llguidance's automaton of substrings."""

import json
from typing import Self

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

    @property
    def chunks(self) -> list[str]:
        return sources.spellings(self.source, str(self))[0].chunks

    def holds(self, text: str) -> bool:
        return bool(sources.quote_spans(text, self.source, str(self)))

    def terminal(self, delimiters: Delimiters) -> str:
        """Lark for every run of the chunks. It takes time and memory in proportion to them."""
        automata = []
        for spelling in sources.spellings(self.source, str(self)):
            spelt = {chunk: delimiters.escaped(chunk) for chunk in set(spelling.chunks)}
            chunks = list(map(spelt.__getitem__, spelling.chunks))
            automata.append(f"%regex {json.dumps({'substring_chunks': chunks})}")
        return f"({' | '.join(automata)})"
