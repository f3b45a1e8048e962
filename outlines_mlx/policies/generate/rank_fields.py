"""Writing JSON in which a value with few options is decided by the likelihood of each whole."""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...constraints import walks
from ...constraints.constraint import State
from ...engine.protocol import Move, Policy, Read, Reading
from ...results import Ranking
from ...results.json_spans import is_number
from ...results.logspace import log_sum, softmax
from ...results.ranking import NOT_NULL
from ...tokens.vocabulary import Mask, count_tokens
from ..healing import Start
from ..path_tree import Path
from ..task import Task
from .contest import Contest
from .drafters import Drafter
from .field_options import Decision, FieldFinder, Option
from .rejections import Rejections
from .writer import Writer


class FieldWriter(Writer):
    def __init__(
        self,
        task: Task,
        start: Start,
        limit: int,
        rejections: Rejections,
        attempt: int,
        drafter: Drafter | None,
        finder: FieldFinder,
    ) -> None:
        super().__init__(task, start, limit, rejections, attempt, drafter)
        self._finder = finder
        # What the output must not go on to spell: a null that has lost its ranking.
        self._ruled_out = b""

    def _write_without_drawing(self) -> Policy[None]:
        while self.speller.stop_string is None:
            yield from super()._write_without_drawing()
            if not self._has_room(self.output) or not (yield from self._rank_field()):
                return

    def _is_before_null(self) -> bool:
        return bool(self._ruled_out) and self._ruled_out.startswith(self._written)

    def _may_draft(self) -> bool:
        # The bias against null holds for the next token alone.
        return super()._may_draft() and not self._is_before_null()

    def _bias(self) -> dict[Any, float]:
        bias = super()._bias()
        if self._is_before_null():
            rest = self._ruled_out[len(self._written) :]
            bias |= dict.fromkeys(self._task.vocabulary.starting_with(rest), -math.inf)
        return bias

    def _rank_field(self) -> Policy[bool]:
        """If a value with few options comes next, decide it. Returns whether it wrote any."""
        task = self._task
        if self._overlap or self.has_ended:
            return False
        if not (decision := self._finder.find(bytes(self._written))):
            return False
        contest = _FieldContest(task, decision, self.context, self._state)
        if not contest.fits:
            return False
        if self._unscored and self._unscored[-1].at in self._ahead:
            yield from self._score()  # A draft has read them already.
        self._drop_draft(0)
        move = contest.move
        readings = yield Move(
            move.tokens, self._unscored + move.reads, move.reserve, unchanged=self._sent
        )
        self._sent = len(move.tokens)
        ranking, spellings = contest.decide(self._record(readings))
        self.field_rankings[decision.pointer] = ranking

        steer = task.steering
        steering = {text: max(map(steer, paths), default=0.0) for text, paths in spellings.items()}
        scores = {each.text: each.score for each in sorted(ranking, key=lambda each: each.text)}
        paths = spellings[self._draw_whole(scores, steering)]
        if not paths:
            self._ruled_out = bytes(self._written) + (decision.lead_of_others or b"") + b"n"
            return False
        path = self._draw_whole(paths, {path: steer(path) for path in paths})
        tokens = walks.spell(self._state, task.vocabulary, task.vocabulary.decode(path))
        self._commit_given(tokens[: self._limit - len(self.output)])
        return True

    def _draw_whole(self, logprobs: dict[Any, float], steering: dict[Any, float]) -> Any:
        """A decision between whole options, steered as one between tokens is."""
        options, bias = list(logprobs), self._rejections.bias(self.steps)
        scores = [logprobs[each] + steering[each] + bias.get(each, 0.0) for each in options]
        index = self._task.draw(scores, self._attempt, len(self.output), options[0])
        share = softmax(list(logprobs.values()))[index]
        self._note(options[index], share, len(options))
        return options[index]


class _FieldContest(Contest):
    """One decision after `tokens`, where the grammar is at `state`."""

    def __init__(self, task: Task, decision: Decision, tokens: list[int], state: State) -> None:
        self._task = task
        paths: dict[str, list[Path]] = {}
        for option in decision.options:
            paths.setdefault(option.text, []).extend(self._paths_of(option))
        super().__init__(task, tokens, paths)
        lead = decision.lead_of_others
        self._others = [] if lead is None else self._reads_of_others(lead, tokens, state)
        self.move.reads += self._others

    def _paths_of(self, option: Option) -> list[Path]:
        """The value as it is tokenised in place, up to the token that closes it: `",` or `"}`."""
        vocabulary = self._task.vocabulary
        size = len(option.rest) + is_number(option.text)
        paths = []
        for sequel in option.sequels:
            tokens = vocabulary.encode(option.rest + sequel)
            ends = np.cumsum([len(vocabulary.spellings[token]) for token in tokens])
            if tokens and ends[-1] >= size:
                paths.append(tuple(tokens[: np.searchsorted(ends, size) + 1]))
        return list(dict.fromkeys(paths))

    def _reads_of_others(self, lead: bytes, tokens: list[int], state: State) -> list[Read]:
        """Reads for the mass of all that is not null, at each token boundary within `lead`."""
        vocabulary = self._task.vocabulary
        branch: Path = (tokens[-1],)
        state, reads = state.fork(), []
        for token in [*vocabulary.encode(lead), None]:
            # Tokens that reach into the value, but not with the n of null.
            entering = []
            for byte in set(range(256)) - {ord("n")}:
                entering += vocabulary.starting_with(lead + bytes([byte]))
            mask = _both(state.mask(), vocabulary.mask(entering))
            named = () if token is None else (token,)
            reads.append(Read(len(tokens) - 1 + len(branch), branch, named, _constant(mask)))
            if token is None or not state.advance(token):
                break
            branch, lead = (*branch, token), lead[len(vocabulary.spellings[token]) :]
        return reads

    def decide(self, readings: list[Reading]) -> tuple[Ranking, dict[str, dict[Path, float]]]:
        """The ranking, and each option's paths and their log-probabilities; none for `NOT_NULL`."""
        spellings = self.absorb(readings)
        logprobs = {text: log_sum(paths.values()) for text, paths in spellings.items()}
        if self._others:
            spellings[NOT_NULL] = {}
            logprobs[NOT_NULL] = _mass(self._others, readings[-len(self._others) :])
        return self.ranking(logprobs, json.loads), spellings


def _mass(reads: list[Read], readings: list[Reading]) -> float:
    terms, so_far = [], 0.0
    for read, reading in zip(reads, readings, strict=True):
        if read.mask:
            terms.append(so_far + reading.allowed - reading.total)
        so_far += sum(map(reading.logprob, read.tokens))
    return log_sum(terms)


def _both(first: Mask, second: Mask) -> Mask:
    return (np.frombuffer(first, np.uint8) & np.frombuffer(second, np.uint8)).tobytes()


def _constant(mask: Mask) -> Callable[[], Mask] | None:
    return (lambda: mask) if count_tokens(mask) else None
