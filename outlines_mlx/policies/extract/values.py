"""Asking for one value: what a window offers for it, and how likely the model finds each."""

import dataclasses
import functools
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

from llguidance import LLMatcher

from ...constraints import regexes
from ...constraints.backends.llguidance.matcher import LLGrammar, TooComplexError
from ...constraints.python_types.json_types import JsonType
from ...constraints.schema.compiling import CompiledSchema, JsonStyle, grammar_around
from ...engine.protocol import Policy
from ...errors import ConstraintError
from ...quotes import KEYWORD
from ...results.logspace import log_product
from ..context import RequestContext
from ..generate.field_options import first_json_value
from ..generate.writer import Writer
from ..healing import Start
from ..pointing import INVENTED_AS_NULL, Goal, search, worth_drafting
from .mentions import Mention
from .prompts import Window
from .quotable import Quotable
from .readings import Candidate, Choice
from .shapes import MOMENTS, Leaf
from .wrapping import unwrapped

# What closes a value. The search stops there, so the rest of that token may be anything.
_CLOSED = r"[,}\]\s](?s:.*)"
_MOST_LABELS_DRAFTED = 64
_RETRIES = 4
# The power of the model's probability for all candidates that is left of a confidence.
_DISCOUNT = 0.25
_DATES_INVENTED = 0.01
_LONGEST_FREE_VALUE = 512  # tokens

Accepts = Callable[[Candidate], bool]


class ValueReader:
    """For one window. `reply` is the JSON so far, and follows the tokens of `prompt`."""

    def __init__(
        self, ctx: RequestContext, text: str, window: Window, mentions: dict[str, list[Mention]]
    ) -> None:
        self._ctx, self._vocabulary = ctx, ctx.vocabulary
        self._quotable = Quotable(unwrapped(text[window.start : window.end]), window.start)
        self._mentions = mentions
        self._offers = functools.cache(self._offers)  # type: ignore[method-assign]
        self._grammar = functools.cache(self._grammar)  # type: ignore[method-assign]

    def choose(
        self,
        leaf: Leaf,
        prompt: list[int],
        reply: str,
        accepts: Accepts = lambda it: True,
        insists: bool = False,
        is_item: bool = False,
    ) -> Policy[Choice]:
        """Null competes with each whole value, also where the schema has no null.

        A quote that `is_item` of a list counts from its opening mark. Models spread their
        probability over many ways to lay out a list, which says nothing against its words.
        """
        if leaf.kind == "free":
            return (yield from self.write(leaf, prompt, reply))
        context, lead = self._split(prompt, reply, reply.rindex(" "))
        grouped: list[bytes] = []
        if leaf.kind == "quote":
            grammar = self._grammar(json.dumps(leaf.schema), lead)
            meanings: Callable[[str], Iterable[Candidate]] = functools.partial(self._quote, leaf)
            sequels: Callable[[str], list[str]] = self._quotable.sequels
        else:
            offers = {
                text: own for text, own in self._offers(leaf).items() if any(map(accepts, own))
            }
            grammar = _one_of(lead, [*offers, "null"], _CLOSED) if offers else None
            meanings = defaultdict(list, offers).__getitem__
            sequels = functools.partial(_sequels, leaf, offers)
            grouped = [text.encode() for text in offers if "," in text and text[0] != '"']
        if not grammar:
            return Choice([], 1.0)

        def candidates(written: str, probability: float) -> list[Candidate]:
            own = () if written == "null" else meanings(written)
            found = (
                Candidate(it.value, written, probability, it.spans, it.certainty) for it in own
            )
            return list(filter(accepts, found))

        def outcome(data: bytes) -> str | None:
            return _whole_value(data[len(lead) :], grouped)

        def drafts(data: bytes) -> list[bytes]:
            begun, due = data[len(lead) :].decode(errors="ignore"), lead[len(data) :]
            return [(due + each).encode() for each in sequels(begun) + ([] if data else ["null"])]

        def suffices(written: str) -> bool:
            return leaf.may_be_absent if written == "null" else bool(candidates(written, 0.0))

        state, room = grammar.start(self._vocabulary), self._ctx.room(len(context))
        given = len(lead) + 1 if is_item and leaf.kind == "quote" else 0
        goal = Goal(outcome, drafts, functools.cache(suffices), _RETRIES if insists else 0, given)
        found = yield from search(self._vocabulary, context, state, goal, room)
        odds = {written: math.exp(logprob) for written, logprob in found.items()}
        fitting = [each for pair in odds.items() for each in candidates(*pair)]
        return _weighed(leaf, fitting, odds.get("null", 0.0))

    def write(self, leaf: Leaf, prompt: list[int], reply: str) -> Policy[Choice]:
        """A value that points nowhere, token by token."""
        context, lead = self._split(prompt, reply, reply.rindex(" "))
        branches = [each | {KEYWORD: False} for each in leaf.schema["anyOf"]]
        compiled = CompiledSchema(JsonType({"anyOf": branches}), JsonStyle())
        grammar = _after(lead, compiled, leaf.may_be_absent)
        start = Start(context, grammar.start(self._vocabulary))
        writer = Writer(self._ctx, start, _LONGEST_FREE_VALUE)
        writer.ends_when_whole = True
        yield from writer.write()
        logprob = log_product(token.constrained_logprob for token in writer.speller.tokens)
        if not writer.has_ended:
            logprob = -math.inf
            yield from writer.close(grammar, ())
        if not (found := first_json_value(writer.speller.text[len(lead) :].encode())):
            return Choice([], 0.0)
        share, value = math.exp(logprob), json.loads(found[1], parse_float=Decimal)
        if value is None:
            return Choice([], share)
        return Choice([Candidate(value, found[1], share, [], share=share)], 0.0)

    def guess(self, leaf: Leaf, prompt: list[int], reply: str) -> Policy[Choice]:
        """For a required value that the text has nothing for. It has no place and no confidence."""
        written = yield from self.write(leaf, prompt, reply)
        return Choice([dataclasses.replace(it, share=0.0) for it in written.candidates], 1.0)

    def goes_on(self, prompt: list[int], reply: str, is_first: bool) -> Policy[float]:
        """The probability that a list has another item, against that of its end."""
        end = len(reply) - 1 if is_first else len(reply.rstrip('"}]'))
        context, lead = self._split(prompt, reply, end)
        if is_first:
            grammar, size = _one_of(lead, ["[", "n"], "(?s:.+)"), len(lead) + 2
        else:
            grammar, size = _one_of(lead, [",", "]", "\n"], "(?s:.*)"), len(lead) + 1

        def outcome(data: bytes) -> str | None:
            if len(data) < size:
                return None
            mark = data[len(lead) : size]
            return "on" if mark == b"," or (mark[:1] == b"[" and mark != b"[]") else "end"

        def drafts(data: bytes) -> list[bytes]:
            marks = ["[{", "[]"] if is_first else [",", "]"]
            return [] if data else [(lead + mark).encode() for mark in marks]

        state, room = grammar.start(self._vocabulary), self._ctx.room(len(context))
        found = yield from search(self._vocabulary, context, state, Goal(outcome, drafts), room)
        on, end_odds = (math.exp(found.get(each, -math.inf)) for each in ("on", "end"))
        return on / (on + end_odds) if on else 0.0

    def _split(self, prompt: list[int], reply: str, at: int) -> tuple[list[int], str]:
        """The reply from `at` on is left to the next tokens, which may merge with it."""
        return prompt + self._vocabulary.encode(reply[:at].encode()), reply[at:]

    def _grammar(self, schema: str, lead: str) -> LLGrammar | None:
        style = JsonStyle(source=self._quotable.source)
        try:
            return _after(lead, CompiledSchema(JsonType(schema), style), True)
        except TooComplexError:
            raise
        except ConstraintError:  # Nothing in this window fits.
            return None

    def _quote(self, leaf: Leaf, written: str) -> list[Candidate]:
        value, spans = self._quotable.find(json.loads(written, strict=False))
        return [Candidate(value, written, 0.0, spans)] if spans and leaf.allows(value) else []

    def _offers(self, leaf: Leaf) -> dict[str, list[Candidate]]:
        """By each way to write them, the values of the window that fit the leaf.

        Until the model has been asked, each has a probability of 1.
        """
        offers: dict[str, list[Candidate]] = {}
        for label in filter(leaf.allows, leaf.labels):
            if label is not None:
                written = json.dumps(label, ensure_ascii=False)
                offers[written] = [Candidate(label, written, 1.0, [])]
        allows = functools.cache(leaf.allows)
        mentions = [(it, _meanings(leaf, it, allows)) for it in self._mentions.get(leaf.kind, ())]
        for is_loose in False, True:
            known = set(offers)
            for mention, meanings in mentions:
                spellings = set(mention.loose_spellings if is_loose else mention.spellings)
                for written in sorted(spellings - known) if meanings else ():
                    offers.setdefault(written, []).extend(meanings)
        return {written: _as_one(own) for written, own in offers.items()}


def _whole_value(data: bytes, grouped: list[bytes]) -> str | None:
    """Models copy an amount such as 1,250.50 without quotes, so its comma need not end a value."""
    if any(each.startswith(data) for each in grouped):
        return None
    if whole := [it for it in grouped if re.match(re.escape(it) + rb"[,}\]\s]", data)]:
        return max(whole, key=len).decode()
    return found[1] if (found := first_json_value(data)) else None


def _weighed(leaf: Leaf, found: list[Candidate], null: float) -> Choice:
    """The spellings of a value count together."""
    by_value: dict[object, Candidate] = {}
    total = null + sum({it.written: it.probability for it in found}.values())
    discount, invented = min(1.0, total) ** _DISCOUNT, INVENTED_AS_NULL * max(0.0, 1 - total)
    if leaf.kind in ("label", *MOMENTS):  # What the model wanted may well be another spelling.
        discount, invented = 1.0, 0.0 if leaf.labels else invented * _DATES_INVENTED
    null, total = null + invented, total + invented
    for each in sorted(found, key=lambda it: (-it.probability, -it.certainty)):
        if (known := by_value.setdefault(each.key, each)) is not each:
            both = known.probability + each.probability
            known.certainty += (each.certainty - known.certainty) * each.probability / (both or 1)
            known.probability = both
            known.spans = list(dict.fromkeys(known.spans + each.spans))
    for each in by_value.values():
        each.share = each.probability / total if total else 0.0
        each.certainty *= discount
    best_first = sorted(by_value.values(), key=lambda it: -it.share)
    return Choice(best_first, null / total if total else 1.0, discount)


def _meanings(leaf: Leaf, mention: Mention, allows: Callable[[Any], bool]) -> list[Candidate]:
    """The readings that fit the leaf. What rules one out makes the others more certain.

    A last resort, such as the 5 of -5, is in doubt.
    """
    readings = dict(mention.readings)
    if leaf.kind == "integer":
        readings = {int(value): odds for value, odds in readings.items() if value == int(value)}
    fitting = {value: odds for value, odds in readings.items() if allows(value)}
    if not (left := sum(fitting.values())):
        return [Candidate(value, "", 0.0, [mention.span], 0.5) for value in fitting][:1]
    scale = sum(mention.readings.values()) / left
    return [
        Candidate(value, "", 0.0, [mention.span], odds * scale)
        for value, odds in fitting.items()
        if odds
    ]


def _as_one(meanings: list[Candidate]) -> list[Candidate]:
    """Mentions that are written alike, by value."""
    by_value: dict[object, Candidate] = {}
    for each in meanings:
        known = by_value.setdefault(each.key, Candidate(each.value, "", 1.0, [], 0.0))
        known.spans += each.spans
        known.certainty = max(known.certainty, each.certainty)
    return list(by_value.values())


def _sequels(leaf: Leaf, offers: Iterable[str], begun: str) -> list[str]:
    rests = [f"{each[len(begun) :]}," for each in offers if each.startswith(begun)]
    if leaf.labels and len(rests) <= _MOST_LABELS_DRAFTED:
        return rests
    if begun:
        return worth_drafting(rests)
    return ['"', *worth_drafting([it for it in rests if it[0] != '"'])]


def _after(lead: str, value: CompiledSchema, may_be_null: bool) -> LLGrammar:
    either = f'({value.start} | "null")' if may_be_null else f"({value.start})"
    return grammar_around([value], f"{json.dumps(lead)} {either} /{_CLOSED}/", "schema", False)


def _one_of(lead: str, texts: Iterable[str], rest: str) -> LLGrammar:
    options = "|".join(map(regexes.literal, texts))
    pattern = f"{regexes.literal(lead)}(?:{options}){rest}"
    return LLGrammar(LLMatcher.grammar_from_regex(pattern), "schema", rules_end=True)
