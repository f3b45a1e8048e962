"""What the words around a candidate say for it, beside what the model says.

The factors are small: they settle what a model leaves open, and never outvote one that is sure.
"""

import functools
import math
import re

import regex

from ...results.sources import CharRange
from .readings import Candidate, Choice

_WORDS = re.compile(r"[A-Z]?[^\W\d_A-Z]{3,}|[A-Z]{3,}(?![a-z])")
# The noun of "the state whose laws apply". Those of "a letter or a memo" are answers.
_SUBJECT = re.compile(r"(?:the|an?) (\w+)(?:\.?$| (?:of|that|wh\w+)\b)", re.IGNORECASE)
_LABEL_LENGTH = 60  # characters
_LEAST_LABEL = 0.5  # Any word of the name gives more, and no one word of the description does.
# The factors for a number or date with the best of labels, and for a part of something longer.
_LABELLED = 5.0
_FRAGMENT = 0.25
# Each pair is matched at the start and at the end of a span.
_Ends = tuple[regex.Pattern[str], regex.Pattern[str]]
# A number that goes on as a date, a time or a code does.
_IN_CODE = regex.compile(r"(?<=\d[-/:.]|\w[-/])"), regex.compile(r"[-/:.]\d")
# A number beside another, in a row whose label says nothing of the column.
_IN_ROW = (
    regex.compile(r"(?<=(?<!\S)\p{Sc}?\d+[.,][\d.,]*\d +\p{Sc}?)"),
    regex.compile(r" +\p{Sc}?\d+[.,][\d.,]*\d(?!\S)"),
)
# A quote that goes on as an address does, or as a name: in capitals, also past brackets.
_NAME = r"\b\p{Lu}(?:\w*|\w{0,2}\.)\)?"  # After a longer word, a full stop ends the sentence.
_IN_NAME = (
    regex.compile(rf"(?<=\w[-./@])|(?<={_NAME} (?:& )?\(?)\p{{Lu}}"),
    regex.compile(rf"[-./@]\w|\.?\)?(?<={_NAME}) (?:&|\p{{Lu}}|\(\p{{Lu}}+\) \p{{Lu}})"),
)
_ASIDE = re.compile(r"\s\([^()]*\)$")


class Cues:
    """For the field `name`, in one document."""

    def __init__(self, text: str, name: str, description: str) -> None:
        self._text = text
        named = [word.lower() for word in _WORDS.findall(name)]
        self._weights = {word.lower(): 0.5 for word in _WORDS.findall(description) if len(word) > 3}
        self._weights |= dict.fromkeys(named, 1.0)
        subject = _SUBJECT.match(description)
        self._echoes = {" ".join(named), subject[1].lower() if subject else ""}
        self._label = functools.cache(self._label)  # type: ignore[method-assign]

    def is_answer(self, candidate: Candidate) -> bool:
        """Asked for "the state whose laws apply", a model that finds none may quote "state"."""
        is_quote = isinstance(candidate.value, str) and candidate.spans
        return not (is_quote and candidate.value.lower() in self._echoes)

    def weigh(self, choice: Choice, is_quote: bool) -> None:
        """The candidates keep what they have together, so null gains and loses nothing."""
        had = sum(each.share for each in choice.candidates)
        factor = self._of_quote if is_quote else self._of_number
        for each in choice.candidates:
            each.spans.sort(key=self._label, reverse=True)
            each.share *= (own := max(map(factor, each.spans), default=1.0))
            # Where all that the model offers are fragments, the best of them is still one.
            each.certainty *= math.pow(min(own, 1.0), (1 - each.probability) / 2)
        if has := sum(each.share for each in choice.candidates):
            for each in choice.candidates:
                each.share *= had / has
        choice.candidates.sort(key=lambda it: -it.share)
        if not is_quote:
            self._doubt_conflicts(choice.candidates)

    def _doubt_conflicts(self, candidates: list[Candidate]) -> None:
        """Two values after "Total" are in conflict, as far as the model is not sure of one."""
        labelled = {at for it in candidates for at in it.spans if self._label(at) > _LEAST_LABEL}
        for each in candidates:
            agreement = (len(labelled.intersection(each.spans)) + 0.5) / (len(labelled) + 0.5)
            each.certainty *= math.pow(agreement, 1 - each.probability)

    def _of_quote(self, span: CharRange) -> float:
        return _FRAGMENT if self._is(_IN_NAME, span) or _ASIDE.search(self._text, *span) else 1.0

    def _of_number(self, span: CharRange) -> float:
        if self._is(_IN_CODE, span):
            return _FRAGMENT
        return math.pow(_LABELLED, min(self._label(span), 1.0))

    def _is(self, ends: _Ends, span: CharRange) -> bool:
        return any(pattern.match(self._text, at) for pattern, at in zip(ends, span, strict=True))

    def _label(self, span: CharRange) -> float:
        """How well the field's own words lead up to it, as "Total due:" does. Nearer is better."""
        if self._is(_IN_ROW, span):
            return 0.0
        line = self._text[max(0, span[0] - _LABEL_LENGTH) : span[0]].rstrip().rpartition("\n")[2]
        ends = {word[0].lower(): word.end() for word in _WORDS.finditer(line)}
        return sum(
            self._weights.get(word, 0.0) / (1 + (len(line) - end) / _LABEL_LENGTH)
            for word, end in ends.items()
        )
