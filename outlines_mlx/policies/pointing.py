"""The likeliest whole values that a grammar allows, in few passes.

It is a beam search whose beams are drafted: once a value has begun, the source says how it goes on.
So one pass reads, for the next several words, how likely the value is to end after each.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..constraints.constraint import State
from ..engine.protocol import NODES_KEPT, ForwardRequest, LogitsQuery, Policy
from ..results.logspace import log_sum
from ..tokens.vocabulary import Vocabulary, shared_length
from .scorer import Path

_BEAMS = 4
_TOP = 8
_MOST_DRAFTS = 3
_DRAFTED_CHARACTERS = 32
# Of the probability that the model gives to what the source lacks, this share speaks for null.
INVENTED_AS_NULL = 0.03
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
    # How often to take up beams that were dropped, if nothing suffices.
    retries: int = 0
    # The probabilities are those given that this many bytes have been written.
    given: int = 0


def search(
    vocabulary: Vocabulary, context: list[int], state: State, goal: Goal, room: float
) -> Policy[dict[str, float]]:
    """The log-probability of each outcome that was found, with no mask and over all spellings."""
    found: defaultdict[str, float] = defaultdict(lambda: -math.inf)
    states: dict[Path, State] = {(): state}
    logprobs: dict[Path, float] = {(): 0.0}
    beams: list[Path] = [()]
    dropped: list[Path] = []
    retries, entering = goal.retries, []
    while beams:
        drafted: dict[Path, set[int]] = {beam: set() for beam in beams}
        for beam in beams:
            for path in _drafts(vocabulary, beam, states, goal, room):
                drafted.setdefault(path[:-1], set()).add(path[-1])
        paths = sorted(drafted)
        # The last token is left to the branches, so that the trunk never has to rewind.
        at, last = len(context), (context[-1],)
        queries = [
            LogitsQuery(at + len(it), last + it, sorted(drafted[it]), states[it].mask, _TOP)
            for it in paths
        ]
        results = yield ForwardRequest(context[:-1], queries, len(states), keep=NODES_KEPT)
        unfinished = []
        for path, result in zip(paths, results, strict=True):
            for token in sorted(drafted[path].union(result.top)):
                longer = (*path, token)
                logprobs[longer] = logprobs[path] + result.logprob(token)
                written = vocabulary.decode(longer)
                if len(vocabulary.decode(path)) < goal.given <= len(written):
                    entering.append(logprobs[longer])
                if (outcome := goal.outcome(written)) is not None:
                    found[outcome] = log_sum([found[outcome], logprobs[longer]])
                elif longer not in drafted and len(longer) < room:
                    unfinished.append(longer)
        unfinished.sort(key=logprobs.__getitem__, reverse=True)
        enough = [logprob for outcome, logprob in found.items() if goal.suffices(outcome)]
        best = max([*enough, *(logprobs[beam] for beam in unfinished[:1])], default=0.0)
        beams = [beam for beam in unfinished[:_BEAMS] if logprobs[beam] > best + _NEGLIGIBLE]
        dropped += unfinished[len(beams) :]
        if retries and not (beams or enough):
            dropped.sort(key=logprobs.__getitem__, reverse=True)
            beams, dropped, retries = dropped[:_BEAMS], dropped[_BEAMS:], retries - 1
        beams = [beam for beam in beams if _advance(states, beam)]
    given = log_sum(entering) if entering else 0.0
    return {outcome: logprob - given for outcome, logprob in found.items()}


def quote_sequels(source: str, begun: str) -> list[str]:
    """Drafts for a JSON string that has `begun`: how the source goes on within the line."""
    if not (words := begun[1:].rpartition("\\")[2]).strip():
        return [] if begun else ['"']
    pattern = r"\s+".join(map(re.escape, words.split(" ")))
    size = max(_DRAFTED_CHARACTERS, 2 * len(begun))
    found = re.findall(rf"{pattern}(\s?.{{0,{size}}}(?!\w))", source)
    sequels = [json.dumps(re.sub(r"\s+", " ", it), ensure_ascii=False)[1:] for it in found]
    return worth_drafting(list(dict.fromkeys(sequels)))


def worth_drafting(sequels: Sequence[str]) -> list[str]:
    """All of them if they are few, and otherwise what they have in common."""
    if len(sequels) <= _MOST_DRAFTS:
        return list(sequels)
    return [sequels[0][: shared_length(min(sequels), max(sequels))]]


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
