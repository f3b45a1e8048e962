"""The Outlines model, with every public call."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any, Unpack

from outlines.models.mlxlm import MLXLM, MLXLMTypeAdapter
from outlines.models.transformers import TransformerTokenizer

from . import batches
from .batches import TokenStream, rows_of, stream_text, text_of
from .calls import Calls
from .constraints.constraint import Constraint
from .constraints.schema.compiling import JsonStyle
from .engine.kv.prefix_cache import PrefixCache
from .engine.selfcheck import FastPaths
from .errors import warn
from .options import CompleteOptions, Options, RankOptions, ScoreOptions, SearchOptions, is_integer
from .policies.priors import mean_scores, with_prior
from .processor import ConstraintProcessor, language_in
from .results import Completion, Ranking


class Model(MLXLM):
    """An MLX language model for Outlines that reports likelihoods. Get one from `load`.

    `model` is the network and `mlx_tokenizer` its tokenizer. Any thread may use it.
    """

    def __init__(self, calls: Calls, tokenizer: Any) -> None:
        # MLXLM.__init__ is passed over because it sets a pad token on the caller's tokenizer.
        self.model = calls.engine.network.module
        self.mlx_tokenizer = tokenizer
        self.type_adapter = MLXLMTypeAdapter(tokenizer, tokenizer.has_chat_template)
        self._calls = calls

    @functools.cached_property
    def tokenizer(self) -> TransformerTokenizer:  # type: ignore[override]
        """Outlines' view of the tokenizer, for custom logits processors."""
        return TransformerTokenizer(copy.deepcopy(self.mlx_tokenizer._tokenizer))

    @property
    def end_token_ids(self) -> frozenset[int]:
        """The tokens that end a generation."""
        return frozenset(self._calls.requests.vocabulary.end_tokens)

    @property
    def context_length(self) -> int | None:
        return self._calls.engine.context_length

    @property
    def has_chat_template(self) -> bool:
        return self._calls.requests.prompts.template.exists

    @property
    def fast_paths(self) -> FastPaths:
        """Which fast paths gave the right numbers on this network, and so are in use."""
        return self._calls.engine.profile.paths

    @property
    def prefix_cache(self) -> PrefixCache:
        """The caches of recent prompts: set its `max_bytes`, or `clear()` it."""
        return self._calls.engine.prefix_cache

    @property
    def batch_bytes(self) -> int:
        """The memory that one batch's caches may take. Long rows run fewer at once."""
        return self._calls.engine.batch_bytes

    @batch_bytes.setter
    def batch_bytes(self, size: int) -> None:
        if not is_integer(size) or size < 1:
            raise ValueError(f"batch_bytes must be a positive integer, not {size!r}")
        self._calls.engine.batch_bytes = size

    @property
    def max_batch_size(self) -> int:
        """How many rows may share a pass. Until it is set, it follows the device and its memory."""
        return self._calls.engine.max_batch_size

    @max_batch_size.setter
    def max_batch_size(self, size: int | None) -> None:
        if size is not None and not (is_integer(size) and size > 0):
            raise ValueError(f"max_batch_size must be a positive integer or None, not {size!r}")
        self._calls.engine.chosen_batch_size = size and int(size)

    def __repr__(self) -> str:
        name = self.mlx_tokenizer.name_or_path or type(self.model).__module__
        return f"outlines_mlx.Model({name!r})"

    def compile(
        self, output_type: Any, *, extra_keys: bool = False, whitespace_pattern: str | None = None
    ) -> Constraint:
        """Compile an output type now, or with options for JSON. Other calls compile as needed."""
        return self._calls.compiler.compile(output_type, JsonStyle(extra_keys, whitespace_pattern))

    # Generating

    def complete(
        self, prompt: Any, output_type: Any = None, **options: Unpack[CompleteOptions]
    ) -> Completion:
        """Generate text, or a value of `output_type`, with the likelihood of every token.

        Greedy, unless `temperature`, `top_k`, `top_p` or `min_p` is given. `top_logprobs` lists
        alternatives, `rank_fields` decides JSON values with few options whole, and
        `on_limit="close"` ends the output validly at `max_tokens`. `docs/api.md` has every option.
        """
        return batches.only(self._calls.complete([prompt], output_type, options))

    def complete_batch(
        self,
        prompts: Iterable[Any],
        output_type: Any = None,
        *,
        return_errors: bool = False,
        **options: Unpack[CompleteOptions],
    ) -> list[Completion]:
        """`complete` for each prompt, in shared passes.

        If a row fails, its error is raised once all have run, and holds their `results`. With
        `return_errors` it takes the row's place instead.
        """
        prompts = list(rows_of(prompts))
        outcomes = self._calls.complete(prompts, output_type, options)
        return batches.collect(outcomes, len(prompts), return_errors)

    def iter_complete(
        self,
        prompts: Iterable[Any],
        output_type: Any = None,
        *,
        return_errors: bool = False,
        **options: Unpack[CompleteOptions],
    ) -> Iterator[Completion]:
        """`complete_batch` for any iterable: lazily, in order and in bounded memory."""
        return batches.lazily(self._calls.complete(prompts, output_type, options), return_errors)

    def stream_tokens(
        self, prompt: Any, output_type: Any = None, **options: Unpack[CompleteOptions]
    ) -> TokenStream:
        """`complete`, a token at a time."""
        return self._calls.stream(prompt, output_type, options)

    # Scoring

    def score(
        self, text: Any, *, prompt: Any = None, **options: Unpack[ScoreOptions]
    ) -> Completion:
        """The likelihood of `text` (or token ids), on its own or as the answer to `prompt`."""
        return batches.only(self._calls.score([text], [prompt], options))

    def score_batch(
        self,
        texts: Iterable[Any],
        *,
        prompts: Iterable[Any] | None = None,
        return_errors: bool = False,
        **options: Unpack[ScoreOptions],
    ) -> list[Completion]:
        """`score` for each text, with errors as in `complete_batch`."""
        texts = list(rows_of(texts))
        return batches.collect(
            self._calls.score(texts, prompts, options), len(texts), return_errors
        )

    def iter_score(
        self,
        texts: Iterable[Any],
        *,
        prompts: Iterable[Any] | None = None,
        return_errors: bool = False,
        **options: Unpack[ScoreOptions],
    ) -> Iterator[Completion]:
        """`score_batch` for any iterable: lazily, in order and in bounded memory."""
        return batches.lazily(self._calls.score(texts, prompts, options), return_errors)

    # Ranking

    def rank(self, prompt: Any, choices: Any, **options: Unpack[RankOptions]) -> Ranking:
        """Order `choices` by the likelihood of each as the whole answer to `prompt`.

        `k` keeps the best few, `prior` corrects for a favourite label (see `estimate_prior`), `by`
        ranks by a mean instead of the sum, and `end` says whether stopping afterwards counts.
        """
        parsed = Options.parse(options, RankOptions)
        return batches.only(self._calls.rank([prompt], self._calls.choices(choices), parsed))

    def rank_batch(
        self,
        prompts: Iterable[Any],
        choices: Any,
        *,
        return_errors: bool = False,
        **options: Unpack[RankOptions],
    ) -> list[Ranking]:
        """`rank` for each prompt, with errors as in `complete_batch`.

        `choices` is one list for all prompts, or a list for each. `prior="batch"` estimates the
        prior from these prompts.
        """
        prompts, parsed = list(rows_of(prompts)), Options.parse(options, RankOptions)
        if parsed.prior != "batch":
            outcomes = self._calls.rank(prompts, choices, parsed)
            return batches.collect(outcomes, len(prompts), return_errors)
        if len(prompts) < 2:
            raise ValueError('prior="batch" needs at least two prompts')
        outcomes = self._calls.rank(
            prompts, choices, dataclasses.replace(parsed, prior=None, k=None)
        )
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
        """`rank_batch` for any iterable: lazily, in order and in bounded memory."""
        parsed = Options.parse(options, RankOptions)
        return batches.lazily(self._calls.rank(prompts, choices, parsed), return_errors)

    def estimate_prior(
        self, prompts: Iterable[Any], choices: Any, **options: Unpack[RankOptions]
    ) -> dict[str, float]:
        """Each choice's mean score over `prompts`, to store and pass as `prior`.

        It holds for this model and this form of prompt, with the same `by` and `end`.
        """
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
        return batches.only(self._calls.search([prompt], output_type, k, options))

    # Outlines 1.x: `model(prompt, T)`, `batch` and `stream` build a generator, which calls these.

    def _outlines_processor(self, output_type: Any, backend: str | None) -> Any:
        if output_type is None:
            return None
        if backend == "xgrammar":
            warn("xgrammar needs PyTorch; llguidance computes its masks")
            backend = "llguidance"
        constraint = self._calls.compiler.compile(output_type, backend=backend)
        return ConstraintProcessor(constraint, self._calls.requests.vocabulary)

    def _from_processor(self, processor: Any, options: dict[str, Any]) -> Any:
        """The output type that `processor` stands for. Any other processor joins the options."""
        if language := language_in(processor):
            return self._calls.compiler.bind(language)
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
