"""The Outlines model: it builds requests and collects their results."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Unpack

from outlines.models.mlxlm import MLXLM, MLXLMTypeAdapter
from outlines.models.transformers import TransformerTokenizer
from outlines.types import Regex

from . import batches
from .batches import TokenStream, paired, rows_of, stream_text, text_of
from .constraints.compiler import Compiler
from .constraints.constraint import Constraint, Language, language_of
from .constraints.schemas import JsonStyle
from .engine.engine import Engine
from .engine.moves import Request
from .engine.prefix_cache import PrefixCache
from .engine.selfcheck import FastPaths
from .errors import ConstraintError
from .options import CompleteOptions, Options, RankOptions, ScoreOptions, SearchOptions, is_integer
from .policies.priors import mean_scores, with_prior
from .processor import ConstraintProcessor, language_in
from .requests import Requests
from .results import Completion, Ranking

_ANY_TEXT = Regex("(?s).*")


class Model(MLXLM):
    """An MLX language model for Outlines that reports likelihoods. Get one from `load`.

    `model` is the network and `mlx_tokenizer` its tokenizer. Any thread may use it.
    """

    def __init__(self, engine: Engine, requests: Requests, tokenizer: Any) -> None:
        # MLXLM.__init__ is passed over because it sets a pad token on the caller's tokenizer.
        self.model = engine.network.module
        self.mlx_tokenizer = tokenizer
        self.type_adapter = MLXLMTypeAdapter(tokenizer, tokenizer.has_chat_template)
        self._engine = engine
        self._requests = requests
        self._compiler = Compiler(requests.vocabulary)

    @functools.cached_property
    def tokenizer(self) -> TransformerTokenizer:  # type: ignore[override]
        """Outlines' view of the tokenizer, for custom logits processors."""
        return TransformerTokenizer(copy.deepcopy(self.mlx_tokenizer._tokenizer))

    @property
    def end_token_ids(self) -> frozenset[int]:
        """The tokens that end a generation."""
        return frozenset(self._requests.vocabulary.end_tokens)

    @property
    def context_length(self) -> int | None:
        return self._engine.context_length

    @property
    def has_chat_template(self) -> bool:
        return self._requests.prompts.has_template

    @property
    def fast_paths(self) -> FastPaths:
        """Which fast paths gave the right numbers on this network, and so are in use."""
        return self._engine.profile.paths

    @property
    def prefix_cache(self) -> PrefixCache:
        """The caches of recent prompts: set its `max_bytes`, or `clear()` it."""
        return self._engine.prefix_cache

    @property
    def batch_bytes(self) -> int:
        """The memory that one batch's caches may take. It decides how many rows run at once."""
        return self._engine.batch_bytes

    @batch_bytes.setter
    def batch_bytes(self, size: int) -> None:
        if not is_integer(size) or size < 1:
            raise ValueError(f"batch_bytes must be a positive integer, not {size!r}")
        self._engine.batch_bytes = size

    def __repr__(self) -> str:
        name = self.mlx_tokenizer.name_or_path or type(self.model).__module__
        return f"outlines_mlx.Model({name!r})"

    def compile(
        self, output_type: Any, *, extra_keys: bool = False, whitespace_pattern: str | None = None
    ) -> Constraint:
        """Compile an output type now, or with options for JSON. Other calls compile as needed."""
        return self._compiler.compile(output_type, JsonStyle(extra_keys, whitespace_pattern))

    # Generating

    def complete(
        self, prompt: Any, output_type: Any = None, **options: Unpack[CompleteOptions]
    ) -> Completion:
        """Generate text, or a value of `output_type`, with the likelihood of every token."""
        return batches.only(self._complete_all([prompt], output_type, options))

    def complete_batch(
        self,
        prompts: Iterable[Any],
        output_type: Any = None,
        *,
        return_errors: bool = False,
        **options: Unpack[CompleteOptions],
    ) -> list[Completion]:
        prompts = list(rows_of(prompts))
        outcomes = self._complete_all(prompts, output_type, options)
        return batches.collect(outcomes, len(prompts), return_errors)

    def iter_complete(
        self,
        prompts: Iterable[Any],
        output_type: Any = None,
        *,
        return_errors: bool = False,
        **options: Unpack[CompleteOptions],
    ) -> Iterator[Completion]:
        return batches.lazily(self._complete_all(prompts, output_type, options), return_errors)

    def stream_tokens(
        self, prompt: Any, output_type: Any = None, **options: Unpack[CompleteOptions]
    ) -> TokenStream:
        return self._stream(prompt, output_type, options)

    def _stream(
        self, prompt: Any, output_type: Any, options: Mapping[str, Any], sample: int = 0
    ) -> TokenStream:
        language, parsed = self._prepare(output_type, options)
        request = self._requests.complete(prompt, language, parsed, sample, streams=True)
        return TokenStream(self._engine, request)

    def _prepare(
        self, output_type: Any, options: Mapping[str, Any]
    ) -> tuple[Language | None, Options]:
        parsed = Options.parse(options, CompleteOptions)
        language = None if output_type is None else self._language(output_type)
        self._requests.check(language, parsed)
        return language, self._resolve_prior(language, parsed) if language else parsed

    def _language(self, output_type: Any) -> Language:
        return language_of(self._compiler.compile(output_type))

    def _complete_all(
        self, prompts: Iterable[Any], output_type: Any, options: Mapping[str, Any], samples: int = 1
    ) -> Iterator[Any]:
        language, parsed = self._prepare(output_type, options)
        stateful = [each for each in parsed.logits_processors if hasattr(each, "reset")]

        def request(prompt: Any, sample: int) -> Request:
            for processor in stateful:
                processor.reset()
            return self._requests.complete(prompt, language, parsed, sample)

        requests = (request(prompt, n) for prompt in rows_of(prompts) for n in range(samples))
        return batches.in_order(self._engine, requests, one_at_a_time=bool(stateful))

    # Scoring

    def score(
        self, text: Any, *, prompt: Any = None, **options: Unpack[ScoreOptions]
    ) -> Completion:
        """The likelihood of `text` (or token ids), on its own or as the answer to `prompt`."""
        return batches.only(self._score_all([text], [prompt], options))

    def score_batch(
        self,
        texts: Iterable[Any],
        *,
        prompts: Iterable[Any] | None = None,
        return_errors: bool = False,
        **options: Unpack[ScoreOptions],
    ) -> list[Completion]:
        texts = list(rows_of(texts))
        return batches.collect(self._score_all(texts, prompts, options), len(texts), return_errors)

    def iter_score(
        self,
        texts: Iterable[Any],
        *,
        prompts: Iterable[Any] | None = None,
        return_errors: bool = False,
        **options: Unpack[ScoreOptions],
    ) -> Iterator[Completion]:
        return batches.lazily(self._score_all(texts, prompts, options), return_errors)

    def _score_all(
        self, texts: Iterable[Any], prompts: Iterable[Any] | None, options: Mapping[str, Any]
    ) -> Iterator[Any]:
        parsed = Options.parse(options, ScoreOptions)
        self._requests.check(None, dataclasses.replace(parsed, end=None))
        pairs: Iterable[tuple[Any, Any]] = zip(rows_of(texts), itertools.repeat(None))
        if prompts is not None:
            pairs = paired(rows_of(texts), rows_of(prompts), "texts and prompts")
        return batches.in_order(self._engine, (self._requests.score(*p, parsed) for p in pairs))

    # Ranking

    def rank(self, prompt: Any, choices: Any, **options: Unpack[RankOptions]) -> Ranking:
        """Order `choices` by the likelihood of each as the whole answer to `prompt`."""
        parsed = Options.parse(options, RankOptions)
        return batches.only(self._rank_all([prompt], self._choices(choices), parsed))

    def rank_batch(
        self,
        prompts: Iterable[Any],
        choices: Any,
        *,
        return_errors: bool = False,
        **options: Unpack[RankOptions],
    ) -> list[Ranking]:
        """`choices` is one list for all prompts, or a list for each."""
        prompts, parsed = list(rows_of(prompts)), Options.parse(options, RankOptions)
        if parsed.prior != "batch":
            outcomes = self._rank_all(prompts, choices, parsed)
            return batches.collect(outcomes, len(prompts), return_errors)
        if len(prompts) < 2:
            raise ValueError('prior="batch" needs at least two prompts')
        outcomes = self._rank_all(prompts, choices, dataclasses.replace(parsed, prior=None, k=None))
        plain = batches.collect(outcomes, len(prompts), return_errors=True)
        prior = mean_scores(each for each in plain if isinstance(each, Ranking))
        corrected = [with_prior(r, prior, parsed.k) if isinstance(r, Ranking) else r for r in plain]
        return batches.collect(corrected, len(prompts), return_errors)

    def iter_rank(
        self,
        prompts: Iterable[Any],
        choices: Any,
        *,
        return_errors: bool = False,
        **options: Unpack[RankOptions],
    ) -> Iterator[Ranking]:
        parsed = Options.parse(options, RankOptions)
        return batches.lazily(self._rank_all(prompts, choices, parsed), return_errors)

    def estimate_prior(
        self, prompts: Iterable[Any], choices: Any, **options: Unpack[RankOptions]
    ) -> dict[str, float]:
        """Each choice's mean score over `prompts`, to store and pass as `prior`."""
        if unusable := {"k", "prior"}.intersection(options):
            raise TypeError(
                f"estimate_prior scores every choice as it is, so it takes no {min(unusable)}"
            )
        prior = mean_scores(self.iter_rank(prompts, choices, **options))
        if not prior:
            raise ValueError("estimate_prior needs at least one prompt")
        return prior

    def search(
        self, prompt: Any, output_type: Any, *, k: int, **options: Unpack[SearchOptions]
    ) -> Ranking:
        """The `k` likeliest distinct outputs of `output_type`, the end token counted."""
        return batches.only(self._search_all([prompt], output_type, k, options))

    def _search_all(
        self, prompts: Iterable[Any], output_type: Any, k: int, options: Mapping[str, Any]
    ) -> Iterator[Any]:
        if not is_integer(k) or k < 1:
            raise ValueError(f"k must be an integer of at least 1, not {k!r}")
        language = self._language(_ANY_TEXT if output_type is None else output_type)
        parsed = Options.parse(options, SearchOptions)
        self._requests.check(language, parsed)
        requests = (self._requests.search(prompt, language, parsed, k) for prompt in prompts)
        return batches.in_order(self._engine, requests)

    def _choices(self, choices: Any) -> Constraint:
        if isinstance(choices, str | Mapping):
            raise ConstraintError(f"choices must be a list, not a {type(choices).__name__}")
        constraint = self._compiler.compile(list(choices) if _is_collection(choices) else choices)
        if not language_of(constraint).choices:
            raise ConstraintError("this output type is no list of choices; use search to rank it")
        return constraint

    def _rank_all(self, prompts: Iterable[Any], choices: Any, options: Options) -> Iterator[Any]:
        @functools.lru_cache(maxsize=16)
        def checked(constraint: Constraint) -> tuple[Language, Options]:
            language = language_of(constraint)
            self._requests.check(language, options)
            return language, self._resolve_prior(language, options)

        def request(prompt: Any, own: Any) -> Request:
            def start(progress: Any) -> Any:  # Inside the job, so that bad choices fail one row.
                prepared = checked(self._choices(own))
                return (yield from self._requests.rank(prompt, *prepared)(progress))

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
            shared = self._choices(choices)
            checked(shared)
            pairs = zip(rows_of(prompts), itertools.repeat(shared))
        return batches.in_order(self._engine, itertools.starmap(request, pairs))

    def _resolve_prior(self, language: Language, options: Options) -> Options:
        """`options` with a content-free prompt replaced by the scores that it gives."""
        if options.prior is None or isinstance(options.prior, Mapping):
            return options
        if options.prior == "batch":
            raise ValueError('prior="batch" is for rank_batch; elsewhere use estimate_prior')
        plain = dataclasses.replace(options, prior=None, k=None, top_logprobs=0)
        request = self._requests.rank(options.prior, language, plain)
        ranking = batches.only(batches.in_order(self._engine, [request]))
        return dataclasses.replace(options, prior=mean_scores([ranking]))

    # Outlines 1.x: `model(prompt, T)`, `batch` and `stream` build a generator, which calls these.

    def _outlines_processor(self, output_type: Any, backend: str | None) -> Any:
        if output_type is None:
            return None
        if backend == "xgrammar":
            warnings.warn("xgrammar needs PyTorch; llguidance computes its masks", stacklevel=4)
            backend = "llguidance"
        constraint = self._compiler.compile(output_type, backend=backend)
        return ConstraintProcessor(constraint, self._requests.vocabulary)

    def _from_processor(self, processor: Any, options: dict[str, Any]) -> Any:
        """The output type that `processor` stands for. Any other processor joins the options."""
        if language := language_in(processor):
            return self._compiler.bind(language)
        if hasattr(processor, "reset"):
            options["logits_processors"] = [processor, *(options.get("logits_processors") or ())]
            return None
        return processor

    def generate(self, model_input: Any, output_type: Any = None, **options: Any) -> str:
        output_type = self._from_processor(output_type, options)
        return text_of(self.complete(model_input, output_type, **options))

    def generate_batch(
        self, model_input: Any, output_type: Any = None, **options: Any
    ) -> list[Any]:
        output_type = self._from_processor(output_type, options)
        results = self.complete_batch(model_input, output_type, **options)
        return [
            text_of(each, f"row {index}: ") if isinstance(each, Completion) else each
            for index, each in enumerate(results)
        ]

    def generate_stream(
        self, model_input: Any, output_type: Any = None, **options: Any
    ) -> Iterator[str]:
        output_type = self._from_processor(output_type, options)
        return stream_text(self.stream_tokens(model_input, output_type, **options))


def _is_collection(choices: Any) -> bool:
    """Enums and `Literal[...]` can be iterated too, but they are output types."""
    is_type = isinstance(choices, type | str | Mapping | set) or hasattr(choices, "__origin__")
    return isinstance(choices, Iterable) and not is_type and not hasattr(choices, "__args__")
