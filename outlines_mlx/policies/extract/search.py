"""The likeliest whole values that a grammar allows, in few passes.

It is a beam search whose beams are drafted: once a value has begun, the source says how it goes on.
So one pass reads, for the next several words, how likely the value is to end after each.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ...constraints.constraint import State
from ...engine.protocol import ForwardRequest, LogitsQuery, Policy
from ...results.logspace import log_sum
from ...tokens.vocabulary import Vocabulary
from ..scorer import Path

_BEAMS = 4
_TOP = 8
# A beam is dropped if it is this much less likely than the best value, or than the best beam.
_NEGLIGIBLE = math.log(0.02)


class Goal(NamedTuple):
    """Each function takes the bytes that have been written."""

    # What they come to, once that is decided.
    outcome: Callable[[bytes], str | None]
    # How they may go on. These bytes are scored whether or not they are likely.
    drafts: Callable[[bytes], Iterable[bytes]]
    # Whether the search may rest on this outcome, and drop what is far less likely.
    suffices: Callable[[str], bool] = lambda outcome: True


def search(
    vocabulary: Vocabulary, context: list[int], state: State, goal: Goal, room: float
) -> Policy[dict[str, float]]:
    """The log-probability of each outcome that was found, with no mask and over all spellings."""
    found: defaultdict[str, float] = defaultdict(lambda: -math.inf)
    states, logprobs = {(): state}, {(): 0.0}
    beams: list[Path] = [()]
    while beams:
        drafted: dict[Path, set[int]] = {beam: set() for beam in beams}
        for beam in beams:
            for path in _drafts(vocabulary, beam, states, goal, room):
                drafted.setdefault(path[:-1], set()).add(path[-1])
        paths = sorted(drafted)
        queries = [
            LogitsQuery(len(context) + len(it), it, sorted(drafted[it]), states[it].mask, _TOP)
            for it in paths
        ]
        unfinished = []
        for path, result in zip(paths, (yield ForwardRequest(context, queries)), strict=True):
            for token in sorted(drafted[path].union(result.top)):
                longer = (*path, token)
                logprobs[longer] = logprobs[path] + result.logprob(token)
                if (outcome := goal.outcome(vocabulary.decode(longer))) is not None:
                    found[outcome] = log_sum([found[outcome], logprobs[longer]])
                elif longer not in drafted and len(longer) < room:
                    unfinished.append(longer)
        beams = sorted(unfinished, key=logprobs.__getitem__, reverse=True)[:_BEAMS]
        best = [logprobs[beam] for beam in beams[:1]]
        best += [logprob for outcome, logprob in found.items() if goal.suffices(outcome)]
        beams = [beam for beam in beams if logprobs[beam] > max(best) + _NEGLIGIBLE]
        beams = [beam for beam in beams if _advance(states, beam)]
    return dict(found)


def _drafts(
    vocabulary: Vocabulary, beam: Path, states: dict[Path, State], goal: Goal, room: float
) -> Iterator[Path]:
    """The beginnings of the beam's drafts, as far as they are legal and undecided."""
    for draft in goal.drafts(vocabulary.decode(beam)):
        path = beam
        for token in vocabulary.encode(draft):
            path = (*path, token)
            if len(path) >= room or not _advance(states, path):
                break
            yield path
            if goal.outcome(vocabulary.decode(path)) is not None:
                break


def _advance(states: dict[Path, State], path: Path) -> bool:
    if path not in states and (state := states[path[:-1]].fork()).advance(path[-1]):
        states[path] = state
    return path in states
