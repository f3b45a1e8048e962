"""One attempt at an output, token by token."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..constraints import walks
from ..constraints.closing import shortest_ending
from ..constraints.constraint import Language, State
from ..engine.moves import Draw, Move, Policy, Read, Reading
from ..results import Ranking, Token
from ..text.speller import Speller
from ..text.vocabulary import Mask, count_tokens
from .field_options import FieldFinder
from .guessing import Copier
from .rank_fields import FieldContest
from .rejections import Rejections, Step
from .task import Task, softmax


class FreeText:
    """The state of no constraint."""

    def __init__(self, mask: Mask | None) -> None:
        self._mask = mask

    def mask(self) -> Any:
        return self._mask

    def forced_bytes(self) -> bytes:
        return b""

    def forced_token(self) -> None:
        return None

    def shortcuts(self) -> list[bytes]:
        return []

    def accepting(self) -> bool:
        return True

    def advance(self, token: int) -> bool:
        return True

    def fork(self) -> FreeText:
        return self


class Writer:
    """Tokens are committed as soon as they are known, and scored in the next pass.

    So forced tokens cost no pass of their own, and still get their true log-probabilities.
    """

    def __init__(
        self,
        task: Task,
        state: State,
        limit: int,
        language: Language | None = None,
        rejections: Rejections | None = None,
        attempt: int = 0,
    ) -> None:
        options = task.options
        self.output: list[int] = []
        self.speller = Speller(options.stop_at)
        self.steps: list[Step] = []
        self.end: Token | None = None
        self.field_rankings: dict[str, Ranking] = {}
        self._task = task
        self._state = state
        self._limit = int(min(limit, task.room(len(task.prompt.tokens))))
        self._language = language
        self._rejections = rejections or Rejections()
        self._attempt = attempt
        self._written = bytearray()
        self._unscored: list[Read] = []
        self._streamed = 0
        # What the output must not go on to spell: a null that has lost its ranking.
        self._ruled_out = b""
        self._fields = FieldFinder(language.source) if language and options.rank_fields else None

        # The user's own functions may keep state, so they see every step, once.
        self._skips_forced = not options.logits_processors
        may_guess = options.fast_forward and not (options.sampler or options.logits_processors)
        self._copier = None
        if language and may_guess and not self._fields and not attempt:
            self._copier = Copier(task.vocabulary, task.prompt.tokens)
        # Readings that a guess has fetched, by position. They hold while the guess does.
        self._ahead: dict[int, Reading] = {}
        self._guessed: list[int] = []
        self._has_guessed = False
        self._hits = 0

    def write(self, until: Callable[[list[int]], bool] | None = None) -> Policy[None]:
        """Write until an end token, a stop string, the limit, or `until(output)`."""
        while self.speller.stop_string is None:
            while self._has_room(self.output) and (token := self._forced(self._state)) is not None:
                self._unscored.append(self._forced_read(self.output, token))
                self._commit(token)
                if not self._task.options.fast_forward:
                    yield from self._score()
            if self._fields and self._has_room(self.output) and (yield from self._rank_field()):
                continue

            if not self._has_room(self.output) and not self._must_end():
                yield from self._score()
                return
            reading = yield from self._score(self._decision(self.output, self._state))
            if self.speller.stop_string is not None:
                return
            share = math.exp(reading.constrained_logprob(reading.drawn))
            self.steps.append(Step(reading.drawn, share, reading.legal_count, len(self.output)))
            if reading.drawn in self._task.vocabulary.end_tokens:
                self.end = self._task.describe(reading.drawn, reading)
                return
            self._commit(reading.drawn)
            self.speller.add(self._task.describe(reading.drawn, reading))
            if until and until(self.output):
                return
            self._stream(self.speller.settled)

    def close(self, rejected: Iterable[str]) -> Policy[bool]:
        """Append the shortest valid ending, if there is one and the context has room for it."""
        assert self._language is not None
        written = bytes(self._written)
        tried = [data for text in rejected if (data := text.encode()).startswith(written)]
        state = walks.state_after(self._language.source, written)
        ending = shortest_ending(state, {data.removeprefix(written) for data in tried})
        if ending is None:
            return False
        vocabulary = self._task.vocabulary
        tokens = walks.spell(self._state, vocabulary, ending)
        if (
            vocabulary.decode(tokens) != ending
            or self._task.room(self._at(self.output + tokens)) < 0
        ):
            return False
        self._commit_given(tokens)
        yield from self._score()
        return True

    def flush(self) -> None:
        self._stream(len(self.speller.tokens))

    def _at(self, output: Sequence[int]) -> int:
        return len(self._task.prompt.tokens) + len(output)

    def _has_room(self, output: Sequence[int]) -> bool:
        return len(output) < self._limit

    def _must_end(self) -> bool:
        """An output that is whole at the limit was not cut short."""
        if not (self._language and self._state.accepting()):
            return False
        return count_tokens(self._state.mask()) == len(self._task.vocabulary.end_tokens)

    def _forced(self, state: State) -> int | None:
        return state.forced_token() if self._skips_forced else None

    def _forced_read(self, output: Sequence[int], token: int) -> Read:
        return Read(self._at(output), tokens=(token,))

    def _decision(self, output: list[int], state: State) -> Read:
        task, options = self._task, self._task.options
        bias = dict(options.logit_bias)
        for token, change in self._rejections.bias(self.steps).items():
            bias[token] = bias.get(token, 0.0) + change
        if self._ruled_out and self._ruled_out.startswith(self._written):
            rest = self._ruled_out[len(self._written) :]
            bias |= dict.fromkeys(task.vocabulary.starting_with(rest), -math.inf)
        key = task.key(self._attempt, task.reasoning_tokens + len(output))
        history = task.prompt.tokens + output if options.logits_processors else []
        draw = Draw(options, key, bias, history)
        return Read(self._at(output), mask=state.mask, top=options.top_logprobs, draw=draw)

    def _commit(self, token: int) -> None:
        if not self._state.advance(token):
            raise AssertionError(f"token {token} was in the mask, but is not legal")
        if self._guessed[:1] == [token]:
            del self._guessed[0]
            self._hits += 1
        else:
            self._guessed = []
            self._ahead = {at: r for at, r in self._ahead.items() if at <= self._at(self.output)}
        self.output.append(token)
        self._written += self._task.vocabulary.spellings[token]

    def _commit_given(self, tokens: Sequence[int]) -> None:
        """Tokens chosen otherwise than by a draw. They are scored under the usual masks."""
        top = self._task.options.top_logprobs
        self._ahead, self._guessed = {}, []  # Those readings name other tokens.
        for token in tokens:
            self._unscored.append(
                Read(self._at(self.output), (), (token,), self._state.fork().mask, top)
            )
            self._commit(token)

    def _score(self, decision: Read | None = None) -> Policy[Any]:
        """Score the committed tokens. Returns the reading for `decision`."""
        wanted = [*self._unscored, decision] if decision else self._unscored
        if reads := [read for read in wanted if read.at not in self._ahead]:
            tokens = (self._task.prompt.tokens + self.output)[: reads[-1].at]
            move = Move(tokens, reads, reserve=max(0, self._limit - len(self.output)))
            if self._copier and decision and self._has_room(self.output):
                move.guess = lambda: self._guess(move)
            readings = yield move
            self._ahead |= {reads[0].at + i: reading for i, reading in enumerate(readings)}
        self._record([self._ahead.pop(read.at) for read in self._unscored])
        return decision and self._ahead.pop(decision.at)

    def _record(self, readings: list[Reading]) -> None:
        for read, reading in zip(self._unscored, readings, strict=True):
            if not read.mask:
                reading = reading.among(read.tokens, self._task.options.top_logprobs)
            self.speller.add(self._task.describe(read.tokens[0], reading))
        self._unscored = []
        self._stream(self.speller.settled)

    def _stream(self, count: int) -> None:
        if self._task.streams:
            self._task.progress.stream.extend(self.speller.tokens[self._streamed : count])
            self._streamed = max(self._streamed, count)

    def _guess(self, move: Move) -> Move | None:
        """`move`, continued with the reads that `write` would make if a guess came true."""
        assert self._copier is not None
        if self._has_guessed:
            self._copier.learn(self._hits)
        self._has_guessed = False
        state, output, reads = self._state.fork(), list(self.output), list(move.reads)
        for token in self._copier.propose(bytes(self._written), self._state.mask()):
            if not self._has_room(output) or not state.advance(token):
                break
            output.append(token)
            copied = len(output)
            while self._has_room(output) and (forced := state.forced_token()) is not None:
                reads.append(self._forced_read(output, forced))
                state.advance(forced)
                output.append(forced)
            reads.append(self._decision(output, state.fork()))
            if len(output) > copied:
                break
        if len(output) == len(self.output):
            return None
        self._guessed, self._hits, self._has_guessed = output[len(self.output) :], 0, True
        return Move(self._task.prompt.tokens + output, reads, move.reserve)

    def _rank_field(self) -> Policy[bool]:
        """If a value with few options comes next, decide it. Returns whether it wrote any."""
        assert self._fields is not None
        if not (decision := self._fields.find(bytes(self._written))):
            return False
        contest = FieldContest(
            self._task, decision, self._task.prompt.tokens + self.output, self._state
        )
        if not contest.fits:
            return False
        move = contest.move
        readings = yield Move(move.tokens, self._unscored + move.reads, move.reserve)
        count = len(self._unscored)
        self._record(readings[:count])
        ranking, spellings = contest.decide(readings[count:])
        self.field_rankings[decision.pointer] = ranking

        steer = self._task.steering
        steering = {text: max(map(steer, paths), default=0.0) for text, paths in spellings.items()}
        scores = {each.text: each.score for each in sorted(ranking, key=lambda each: each.text)}
        paths = spellings[self._draw_whole(scores, steering)]
        if not paths:
            self._ruled_out = bytes(self._written) + (decision.lead_of_others or b"") + b"n"
            return False
        vocabulary = self._task.vocabulary
        data = vocabulary.decode(self._draw_whole(paths, {path: steer(path) for path in paths}))
        tokens = walks.spell(self._state, vocabulary, data)
        self._commit_given(tokens[: self._limit - len(self.output)])
        return True

    def _draw_whole(self, logprobs: dict[Any, float], steering: dict[Any, float]) -> Any:
        """A decision between whole options, steered as one between tokens is."""
        options, bias = list(logprobs), self._rejections.bias(self.steps)
        scores = [logprobs[each] + steering[each] + bias.get(each, 0.0) for each in options]
        index = self._task.draw(scores, self._attempt, len(self.output), options[0])
        share = softmax(list(logprobs.values()))[index]
        self.steps.append(Step(options[index], share, len(options), len(self.output)))
        return options[index]
