"""What the public calls have in common: check the arguments, then run a request for each row."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from outlines.types import Regex

from .batches import TokenStream, in_order, is_table, only, paired, rows_of
from .constraints.compiler import Compiler
from .constraints.constraint import Constraint, Language, language_of
from .engine.engine import Engine
from .engine.protocol import Policy, Progress, Request
from .errors import ConstraintError
from .options import CompleteOptions, Options, ScoreOptions, SearchOptions, is_integer
from .policies.priors import mean_scores
from .requests import Requests
from .results import Completion, Ranking

_ANY_TEXT = Regex("(?s).*")


class Calls:
    """An argument that is bad for all rows raises at once. A row's own error takes its place."""

    def __init__(self, engine: Engine, requests: Requests) -> None:
        self.engine = engine
        self.requests = requests
        self.compiler = Compiler(requests.vocabulary)

    def prepare(
        self, output_type: Any, options: Mapping[str, Any]
    ) -> tuple[Language | None, Options]:
        parsed = Options.parse(options, CompleteOptions)
        language = None if output_type is None else self._language(output_type)
        return language, self._checked(language, parsed)

    def complete(
        self, prompts: Iterable[Any], output_type: Any, options: Mapping[str, Any], samples: int = 1
    ) -> Iterator[Completion | Exception]:
        language, parsed = self.prepare(output_type, options)
        stateful = [each for each in parsed.logits_processors if hasattr(each, "reset")]

        def request(prompt: Any, sample: int) -> Request:
            for processor in stateful:
                processor.reset()
            return self.requests.complete(prompt, language, parsed, sample)

        requests = (request(prompt, n) for prompt in rows_of(prompts) for n in range(samples))
        return in_order(self.engine, requests, one_at_a_time=bool(stateful))

    def stream(
        self, prompt: Any, output_type: Any, options: Mapping[str, Any], sample: int = 0
    ) -> TokenStream:
        language, parsed = self.prepare(output_type, options)
        request = self.requests.complete(prompt, language, parsed, sample, streams=True)
        return TokenStream(self.engine, request)

    def score(
        self, texts: Iterable[Any], prompts: Iterable[Any] | None, options: Mapping[str, Any]
    ) -> Iterator[Completion | Exception]:
        parsed = Options.parse(options, ScoreOptions)
        self.requests.check(None, dataclasses.replace(parsed, end=None))
        pairs: Iterable[tuple[Any, Any]] = zip(rows_of(texts), itertools.repeat(None))
        if prompts is not None:
            pairs = paired(rows_of(texts), rows_of(prompts), "texts and prompts")
        return in_order(self.engine, (self.requests.score(*pair, parsed) for pair in pairs))

    def search(
        self, prompts: Iterable[Any], output_type: Any, k: int, options: Mapping[str, Any]
    ) -> Iterator[Ranking | Exception]:
        if not is_integer(k) or k < 1:
            raise ValueError(f"k must be an integer of at least 1, not {k!r}")
        language = self._language(_ANY_TEXT if output_type is None else output_type)
        parsed = self._checked(language, Options.parse(options, SearchOptions))
        requests = (self.requests.search(prompt, language, parsed, k) for prompt in prompts)
        return in_order(self.engine, requests)

    def rank(
        self, prompts: Iterable[Any], choices: Any, options: Options
    ) -> Iterator[Ranking | Exception]:
        """`choices` is one list for all prompts, or a list for each."""

        @functools.lru_cache(maxsize=16)
        def checked(constraint: Constraint) -> tuple[Language, Options]:
            language = language_of(constraint)
            return language, self._checked(language, options)

        def request(prompt: Any, own: Any) -> Request:
            # Inside the job, so that bad choices fail one row.
            def start(progress: Progress) -> Policy[Ranking]:
                prepared = checked(self.choices(own))
                return (yield from self.requests.rank(prompt, *prepared)(progress))

            return start

        is_each = False
        if _is_collection(choices):
            rest = iter(choices)
            head = list(itertools.islice(rest, 1))
            is_each = any(isinstance(each, list | tuple) for each in head)
            choices = choices if isinstance(choices, Sequence) else itertools.chain(head, rest)
        if is_each:
            pairs = paired(rows_of(prompts), choices, "prompts and lists of choices")
        else:
            shared = self.choices(choices)
            checked(shared)
            pairs = zip(rows_of(prompts), itertools.repeat(shared))
        return in_order(self.engine, itertools.starmap(request, pairs))

    def choices(self, choices: Any) -> Constraint:
        if isinstance(choices, str | Mapping) or is_table(choices):
            raise ConstraintError(f"choices must be a list, not a {type(choices).__name__}")
        constraint = self.compiler.compile(list(choices) if _is_collection(choices) else choices)
        if not language_of(constraint).choices:
            raise ConstraintError("this output type is no list of choices; use search to rank it")
        return constraint

    def _language(self, output_type: Any) -> Language:
        return language_of(self.compiler.compile(output_type))

    def _checked(self, language: Language | None, options: Options) -> Options:
        """`options`, with a content-free prompt as prior replaced by the scores that it gives."""
        self.requests.check(language, options)
        if language is None or options.prior is None or isinstance(options.prior, Mapping):
            return options
        if options.prior == "batch":
            raise ValueError('prior="batch" is for rank_batch; elsewhere use estimate_prior')
        plain = dataclasses.replace(options, prior=None, k=None, top_logprobs=0)
        ranking = only(in_order(self.engine, [self.requests.rank(options.prior, language, plain)]))
        return dataclasses.replace(options, prior=mean_scores([ranking]))


def _is_collection(choices: Any) -> bool:
    """Enums and `Literal[...]` can be iterated too, but they are output types."""
    is_type = isinstance(choices, type | str | Mapping | set) or hasattr(choices, "__origin__")
    return isinstance(choices, Iterable) and not is_type and not hasattr(choices, "__args__")
