"""Writing JSON in which a value with few options is decided by the likelihood of each whole."""

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...constraints import walks
from ...engine.protocol import ForwardRequest, LogitsQuery, LogitsResult, Policy
from ...results.json_spans import is_number
from ...results.logspace import log_sum, softmax
from ...results.ranking import NOT_NULL
from ...tokens.vocabulary import Mask, Vocabulary, count_tokens
from ..context import RequestContext
from ..healing import Start
from ..pointing import INVENTED_AS_NULL, Goal, quote_sequels, search
from ..scorer import CandidateScorer, Path
from .field_options import FieldFinder, Option, RankableField, first_json_value, is_quote
from .rejections import Rejections
from .writer import Writer


class FieldWriter(Writer):
    def __init__(
        self,
        ctx: RequestContext,
        start: Start,
        limit: int,
        rejections: Rejections,
        attempt: int,
        finder: FieldFinder,
    ) -> None:
        super().__init__(ctx, start, limit, rejections, attempt)
        self._finder = finder
        # What the output must not go on to spell: a null that has lost its ranking.
        self._ruled_out = b""

    def _fast_forward(self) -> Policy[None]:
        while self.speller.stop_string is None:
            yield from super()._fast_forward()
            if not self._has_room(self.output) or not (yield from self._rank_field()):
                return

    def _is_before_null(self) -> bool:
        return bool(self._ruled_out) and self._ruled_out.startswith(self._written)

    def _may_draft(self) -> bool:
        # The bias against null holds for the next token alone.
        return super()._may_draft() and not self._is_before_null()

    def _watch_for_rankings(self) -> Callable[[bytes], bool]:
        return self._finder.lookahead()

    def _bias(self) -> dict[Any, float]:
        bias = super()._bias()
        if self._is_before_null():
            rest = self._ruled_out[len(self._written) :]
            bias |= dict.fromkeys(self._ctx.vocabulary.starting_with(rest), -math.inf)
        return bias

    def _rank_field(self) -> Policy[bool]:
        """If a value with few options comes next, decide it. Returns whether it wrote any."""
        ctx = self._ctx
        if self._overlap or self.has_ended:
            return False
        if not (field := self._finder.find(bytes(self._written))):
            return False
        paths = _paths_of(ctx.vocabulary, field.options)
        scorer = CandidateScorer(ctx, paths)
        if not all(paths.values()) or ctx.room(len(self.context) + scorer.depth) < 0:
            return False
        if self._unscored and self._unscored[-1].at in self._prefetched:
            yield from self._score()  # A draft has scored them already.
        self._drop_draft(0)
        is_optional_quote = "null" in paths and is_quote(field.state, ctx.source or "")
        quotes = None
        if is_optional_quote and field.lead_of_others is not None:
            quotes = yield from self._mass_of_quotes(field.lead_of_others)
        forward = scorer.forward_after(self.context)
        others = self._queries_of_others(field) if quotes is None else []
        queries = [*self._unscored, *forward.queries, *others]
        results = self._record(
            (yield ForwardRequest(forward.tokens, queries, forward.reserve, unchanged=self._sent))
        )
        self._sent = len(forward.tokens)
        scorer.add_results(results)
        logprobs = scorer.logprobs()
        if quotes is not None:
            logprobs[NOT_NULL] = quotes
        elif others:
            logprobs[NOT_NULL] = _mass(others, results[-len(others) :])
        if is_optional_quote:
            invented = max(1e-12, -math.expm1(log_sum(logprobs.values())))
            logprobs["null"] = log_sum([logprobs["null"], math.log(INVENTED_AS_NULL * invented)])
        ranking = scorer.ranking(logprobs, json.loads)
        self.field_rankings[field.pointer] = ranking

        bias_of = ctx.logit_bias_of
        biases = {text: max(map(bias_of, paths.get(text, ())), default=0.0) for text in logprobs}
        spellings = paths.get(self._sample_option(dict(sorted(logprobs.items())), biases))
        if not spellings:
            self._ruled_out = bytes(self._written) + (field.lead_of_others or b"") + b"n"
            return False
        by_path = {path: scorer.path_logprob(path) for path in spellings}
        path = self._sample_option(by_path, {path: bias_of(path) for path in spellings})
        tokens = walks.spell(self._state, ctx.vocabulary, ctx.vocabulary.decode(path))
        self._commit_chosen(tokens[: self._limit - len(self.output)])
        return True

    def _sample_option(self, logprobs: dict[Any, float], biases: dict[Any, float]) -> Any:
        """A decision between whole options, biased as one between tokens is."""
        options, bias = list(logprobs), self._rejections.bias(self.steps)
        scores = [logprobs[each] + biases[each] + bias.get(each, 0.0) for each in options]
        index = self._ctx.sample_candidate(scores, self._attempt, len(self.output), options[0])
        share = softmax(list(logprobs.values()))[index]
        self._record_step(options[index], share, len(options))
        return options[index]

    def _mass_of_quotes(self, lead: bytes) -> Policy[float]:
        """That of the likeliest whole quotes, where they are too many to rank.

        A model that is about to invent a value is sure to open a string, and of no whole quote.
        """
        ctx, source = self._ctx, self._ctx.source or ""
        yield from self._score()

        def outcome(data: bytes) -> str | None:
            return found[1] if (found := first_json_value(data[len(lead) :])) else None

        def drafts(data: bytes) -> list[bytes]:
            sequels = quote_sequels(source, data[len(lead) :].decode(errors="ignore"))
            return [lead[len(data) :] + each.encode() for each in sequels]

        room, self._sent = ctx.room(len(self.context)), 0
        goal = Goal(outcome, drafts)
        found = yield from search(ctx.vocabulary, self.context, self._state.fork(), goal, room)
        return log_sum(logprob for text, logprob in found.items() if text != "null")

    def _queries_of_others(self, field: RankableField) -> list[LogitsQuery]:
        """Queries for the mass of all that is not null, at each token boundary before the value."""
        if (lead := field.lead_of_others) is None:
            return []
        vocabulary, tokens = self._ctx.vocabulary, self.context
        branch: Path = (tokens[-1],)
        state, queries = self._state.fork(), []
        for token in [*vocabulary.encode(lead), None]:
            # Tokens that reach into the value, but not with the n of null.
            entering = []
            for byte in set(range(256)) - {ord("n")}:
                entering += vocabulary.starting_with(lead + bytes([byte]))
            mask = _both(state.mask(), vocabulary.mask(entering))
            named = () if token is None else (token,)
            queries.append(
                LogitsQuery(len(tokens) - 1 + len(branch), branch, named, _constant(mask))
            )
            if token is None or not state.advance(token):
                break
            branch, lead = (*branch, token), lead[len(vocabulary.spellings[token]) :]
        return queries


def _paths_of(vocabulary: Vocabulary, options: list[Option]) -> dict[str, list[Path]]:
    """Each value as it is tokenised in place, up to the token that closes it: `",` or `"}`."""
    paths: dict[str, dict[Path, None]] = {option.text: {} for option in options}
    for option in options:
        size = len(option.rest) + (1 if is_number(option.text) else 0)
        for continuation in option.sequels:
            tokens = vocabulary.encode(option.rest + continuation)
            ends = np.cumsum([len(vocabulary.spellings[token]) for token in tokens])
            if tokens and ends[-1] >= size:
                paths[option.text][tuple(tokens[: np.searchsorted(ends, size) + 1])] = None
    return {text: list(own) for text, own in paths.items()}


def _mass(queries: list[LogitsQuery], results: list[LogitsResult]) -> float:
    terms, so_far = [], 0.0
    for query, result in zip(queries, results, strict=True):
        if query.mask:
            terms.append(so_far + result.allowed - result.total)
        so_far += sum(map(result.logprob, query.tokens))
    return log_sum(terms)


def _both(first: Mask, second: Mask) -> Mask:
    return (np.frombuffer(first, np.uint8) & np.frombuffer(second, np.uint8)).tobytes()


def _constant(mask: Mask) -> Callable[[], Mask] | None:
    return (lambda: mask) if count_tokens(mask) else None
