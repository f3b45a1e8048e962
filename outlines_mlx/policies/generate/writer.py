"""One attempt at an output, token by token."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from ...constraints import walks
from ...constraints.closing import shortest_ending
from ...constraints.constraint import Grammar, State
from ...engine.protocol import (
    DraftBudget,
    Drafting,
    DraftToken,
    ForwardRequest,
    LogitsQuery,
    LogitsResult,
    Policy,
    SamplingParams,
    TokenGroups,
)
from ...results import Ranking, Token
from ...tokens.speller import Speller
from ...tokens.vocabulary import count_tokens
from ..context import RequestContext
from ..healing import Start
from .drafters import Drafter, Guess, ModelDrafter, Prefix, PromptLookupDrafter
from .drafting import DraftBuilder
from .rejections import Rejections, Step

# Running ahead costs a pass whenever forced tokens follow. This far into a value, that is rare.
_LONG_VALUE = 16


class Writer:
    """Tokens are committed as soon as they are known, and scored in the next pass.

    So forced tokens cost no pass of their own, and still get their true log-probabilities.
    Drafts change nothing that it writes: a draft only fetches results before they are asked for.
    """

    def __init__(
        self,
        ctx: RequestContext,
        start: Start,
        limit: int,
        rejections: Rejections | None = None,
        attempt: int = 0,
    ) -> None:
        self.output: list[int] = []
        self.speller = Speller(ctx.options.stop_at, len(ctx.vocabulary.decode(start.echo)))
        self.steps: list[Step] = []
        self.end: Token | None = None
        self.field_rankings: dict[str, Ranking] = {}
        # The text is part of a longer one, so no end token follows it.
        self.ends_when_whole = False
        # If `groups` is set, `masses` has their probabilities at each token, and at the end.
        self.groups: TokenGroups | None = None
        self.masses: list[Sequence[float]] = []
        self._ctx = ctx
        self._start = start
        self._state = start.state
        self._is_free = start.is_free
        # An echo is no output: it raises the limit by one, and is left out of the text.
        self._limit = int(min(limit, ctx.room(len(start.context) + len(start.echo))))
        self._echoed = 0
        self._overlap = self.speller.skip
        self._rejections = rejections or Rejections()
        self._attempt = attempt
        # The prompt and the output, and how much of them the last request held.
        self.context = list(start.context)
        self._sent = 0
        self._samples_in_a_row = 0
        self._written = bytearray()
        self._counts: Counter[int] = Counter()
        self._unscored: list[LogitsQuery] = []
        self._streamed = 0
        self._lookup: Drafter = PromptLookupDrafter(ctx.vocabulary, start.context, self._is_free)
        # Results by position. Those past the output hold as long as it follows `_drafted`.
        self._prefetched: dict[int, LogitsResult] = {}
        self._drafted: list[int] = []
        self._guesses: dict[int, list[Guess]] = {}

    @property
    def length(self) -> int:
        return len(self.output) - self._echoed

    @property
    def has_ended(self) -> bool:
        return self.end is not None or (self.ends_when_whole and self._state.accepting())

    def write(self) -> Policy[None]:
        """Write until the text ends, or a stop string or the limit ends it."""
        while self.speller.stop_string is None:
            yield from self._fast_forward()
            if self.has_ended or not (self._has_room(self.output) or self._must_end()):
                yield from self._score()
                return
            (result,) = yield from self._score(self._sampling_query(self.output, self._state))
            if self.speller.stop_string is not None:
                return
            for guess in self._guesses.pop(self._at(self.output), ()):
                guess.learn(result.sampled)
            share = math.exp(result.constrained_logprob(result.sampled))
            self._record_step(result.sampled, share, result.legal_count)
            if result.sampled in self._ctx.vocabulary.end_tokens:
                self.end = self._ctx.describe(result.sampled, result)
                self.masses.append(result.masses)
                return
            self._commit(result.sampled)
            self._spell(result.sampled, result, self._at(self.output) - 1)
            if self._is_interrupted():
                return
            self._stream(self._settled())

    def close(self, grammar: Grammar, rejected: Iterable[str]) -> Policy[bool]:
        """Append the shortest valid ending, if there is one and the context has room for it."""
        written = bytes(self._written)
        tried = [data for text in rejected if (data := text.encode()).startswith(written)]
        ending = shortest_ending(grammar, written, {data.removeprefix(written) for data in tried})
        if ending is None:
            return False
        vocabulary = self._ctx.vocabulary
        tokens = walks.spell(self._state, vocabulary, ending)
        fits = self._ctx.room(self._at(self.output + tokens)) >= 0
        if vocabulary.decode(tokens) != ending or not fits:
            return False
        self._commit_chosen(tokens)
        yield from self._score()
        return True

    def flush(self) -> None:
        self._stream(len(self.speller.tokens))

    def _is_interrupted(self) -> bool:
        return False

    def _settled(self) -> int:
        """How many tokens are sure to stay as they are, and so can be streamed."""
        return self.speller.settled

    def _fast_forward(self) -> Policy[None]:
        options = self._ctx.options
        if options.logits_processors:  # They may keep state, so they see every step.
            return
        while self._has_room(self.output) and (token := self._state.forced_token()) is not None:
            self._unscored.append(self._forced_query(self.output, token))
            self._commit(token)
            if not options.fast_forward:
                yield from self._score()

    def _at(self, output: Sequence[int]) -> int:
        return len(self._start.context) + len(output)

    def _has_room(self, output: Sequence[int]) -> bool:
        return len(output) < self._limit

    def _must_end(self) -> bool:
        """An output that is whole at the limit was not cut short."""
        if self._is_free or not self._state.accepting():
            return False
        return count_tokens(self._state.mask()) == len(self._ctx.vocabulary.end_tokens)

    def _forced_query(self, output: Sequence[int], token: int) -> LogitsQuery:
        return LogitsQuery(self._at(output), tokens=(token,), groups=self.groups)

    def _sampling_query(self, output: list[int], state: State) -> LogitsQuery:
        ctx, options = self._ctx, self._ctx.options
        key = ctx.key(self._attempt, ctx.reasoning_tokens + len(output))
        history = self._start.context + output if options.logits_processors else []
        counts = dict(self._counts)
        for token in output[len(self.output) :] if options.penalty else ():  # Those of a draft.
            counts[token] = counts.get(token, 0) + 1
        params = SamplingParams(options, key, self._bias(), history, counts)
        mask = functools.cache(state.mask)  # Drafters ask for it too.
        return LogitsQuery(
            self._at(output), (), (), mask, options.top_logprobs, params, self.groups
        )

    def _bias(self) -> dict[Any, float]:
        bias = dict(self._ctx.options.logit_bias)
        for token, change in self._rejections.bias(self.steps).items():
            bias[token] = bias.get(token, 0.0) + change
        return bias

    def _commit(self, token: int) -> None:
        if not self._state.advance(token):
            raise AssertionError(f"token {token} was in the mask, but is not legal")
        if self._drafted[:1] == [token]:
            del self._drafted[0]
        elif self._drafted:
            self._drop_draft(self._at(self.output) + 1)
        self.output.append(token)
        self.context.append(token)
        spelling = self._ctx.vocabulary.spellings[token]
        if len(spelling) <= self._overlap:
            self._echoed, self._limit = self._echoed + 1, self._limit + 1
        elif self._ctx.options.penalty:
            self._counts[token] += 1
        self._written += spelling[self._overlap :]
        self._overlap = max(0, self._overlap - len(spelling))

    def _drop_draft(self, first: int) -> None:
        """Forget what was prefetched for the positions from `first` on."""
        self._drafted, self._guesses = [], {}
        self._prefetched = {at: result for at, result in self._prefetched.items() if at < first}

    def _spell(self, token: int, result: LogitsResult, at: int) -> None:
        if at < len(self._start.context) + self._echoed:
            self.speller.skip -= len(self._ctx.vocabulary.spellings[token])
        else:
            self.speller.add(self._ctx.describe(token, result))
            self.masses.append(result.masses)

    def _record_step(self, choice: Hashable, share: float, option_count: int) -> None:
        self.steps.append(Step(choice, share, option_count, self.length))

    def _commit_chosen(self, tokens: Sequence[int]) -> None:
        """Tokens chosen otherwise than by sampling. They are scored under the usual masks."""
        self._drop_draft(self._at(self.output))  # Those results name other tokens.
        top = self._ctx.options.top_logprobs
        for token in tokens:
            at, mask = self._at(self.output), self._state.fork().mask
            self._unscored.append(LogitsQuery(at, (), (token,), mask, top, groups=self.groups))
            self._commit(token)

    def _score(self, *further: LogitsQuery) -> Policy[list[LogitsResult]]:
        """Score the committed tokens, in one request with the `further` queries."""
        queries = [*self._unscored, *further]
        return self._record((yield from self._fetch(queries)) if queries else [])

    def _fetch(self, queries: list[LogitsQuery]) -> Policy[list[LogitsResult]]:
        if missing := [query for query in queries if query.at not in self._prefetched]:
            forward = self._forward(missing)
            if self._may_draft() and queries[-1].sampling and self._has_room(self.output):
                forward.speculate = functools.partial(self._draft, queries[-1])
            self._prefetched |= dict(enumerate((yield forward), missing[0].at))
        return [self._prefetched.pop(query.at) for query in queries]

    def _may_draft(self) -> bool:
        """A draft samples its tokens ahead of time.

        That would call the user's functions for steps that are never taken, miss the bias that
        earlier attempts put on each step, and count an echo towards the penalties.
        """
        options = self._ctx.options
        has_functions = options.sampler or options.logits_processors
        return options.fast_forward and not (has_functions or self._attempt or self._overlap)

    def _draft(self, query: LogitsQuery, budget: DraftBudget) -> Drafting[list[DraftToken]]:
        """Guesses from `query` on, with the queries that `write` would make if they came true."""
        vocabulary, drafters = self._ctx.vocabulary, [self._lookup]
        if budget.model:
            drafters.append(ModelDrafter(budget.model, self._is_free, self._limit - self.length))
        builder = DraftBuilder(drafters, budget)
        prefix = Prefix(self.context, [], bytes(self._written), query)
        state, is_ranked_after = self._state, None
        while self._has_room(output := self.output + prefix.drafted):
            guess = yield from builder.guess(prefix)
            if not guess or guess.token in vocabulary.end_tokens:
                break
            if not (state := state.fork()).advance(guess.token):
                break
            output.append(guess.token)
            forced, queries = [], []
            while self._has_room(output) and (token := state.forced_token()) is not None:
                queries.append(self._forced_query(output, token))
                state.advance(token)
                output.append(token)
                forced.append(token)
            written = prefix.written + vocabulary.decode([guess.token, *forced])
            is_ranked_after = is_ranked_after or self._watch_for_rankings()
            if is_ranked_after(written):  # The ranking's pass would feed these tokens anyway.
                break
            queries.append(self._sampling_query(output, state))
            builder.add(guess, forced, queries)
            prefix = Prefix(self.context, output[len(self.output) :], written, queries[-1])
        self._drafted, self._guesses = prefix.drafted, builder.guesses
        return builder.tokens

    def _watch_for_rankings(self) -> Callable[[bytes], bool]:
        """For one draft as it grows: whether a value is ranked after that text."""
        return lambda written: False

    def _forward(self, queries: list[LogitsQuery]) -> ForwardRequest:
        room = max(0, self._limit - len(self.output))
        self._samples_in_a_row = self._samples_in_a_row + 1 if len(queries) == 1 else 0
        is_free = self._is_free or self._samples_in_a_row > _LONG_VALUE
        runs_ahead = is_free and room > 1 and queries[-1].sampling is not None
        unchanged, self._sent = self._sent, len(self.context)
        return ForwardRequest(
            self.context, queries, room, unchanged=unchanged, runs_ahead=runs_ahead
        )

    def _record(self, results: list[LogitsResult]) -> list[LogitsResult]:
        """Give the unscored tokens their results, which come first. Returns the rest."""
        scored, self._unscored = self._unscored, []
        for query, result in zip(scored, results[: len(scored)], strict=True):
            if not query.mask:
                result = result.among(query.tokens, self._ctx.options.top_logprobs)
            self._spell(query.tokens[0], result, query.at)
        self._stream(self._settled())
        return results[len(scored) :]

    def _stream(self, count: int) -> None:
        if self._ctx.streams and count > self._streamed:
            self._send(self.speller.tokens[self._streamed : count])
            self._streamed = count

    def _send(self, tokens: list[Token]) -> None:
        self._ctx.progress.stream.extend(tokens)
