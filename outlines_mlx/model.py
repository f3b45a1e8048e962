"""The Outlines model, with every public call.

A call checks its arguments once, and runs a policy for each row. An argument that is bad for all
rows raises at once; a row's own error takes the place of its result.
"""

from __future__ import annotations

import asyncio
import copy
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, Unpack, overload

from outlines.models.mlxlm import MLXLM, MLXLMTypeAdapter
from outlines.models.transformers import TransformerTokenizer
from outlines.types import Regex

from . import batches, fitting
from .batches import TokenStream, collect, lazily, only, rows_of, stream_text, text_of
from .calibration.guarantees import Promise
from .calibration.recall import MinRecall
from .calibration.stored import PathLike
from .calibration.truths import paired
from .chat.prompts import Prompt, PromptEncoder
from .compat.processor import ConstraintProcessor, language_in
from .constraints.compiler import Compiler
from .constraints.constraint import Constraint, Language, language_of
from .constraints.output_types import OutputType
from .constraints.schema.compiling import JsonStyle
from .engine.engine import Engine
from .engine.kv.prefix_cache import PrefixCache
from .engine.protocol import Policy, Progress, Request, Result
from .engine.selfcheck import FastPaths
from .engine.worker import Worker
from .errors import warn
from .options import (
    DEFAULT_THINKING_BUDGET,
    CompleteOptions,
    Options,
    PromptLike,
    PromptOptions,
    RankOptions,
    RenderOptions,
    ScoreOptions,
    SearchOptions,
    TextLike,
    is_integer,
)
from .policies.custom import CustomPolicy, run_custom
from .policies.decide import BranchCache, Survey
from .policies.generate import Toolbox, generate, think
from .policies.priors import mean_scores, with_prior
from .policies.rank import rank
from .policies.score import score, score_record
from .policies.search import search
from .policies.task import Task, check_options, pause_before_ranking
from .questions import Input, Question, Wording, check_questions
from .results import Completion, Decision, Ranking

_ANY_TEXT = Regex("(?s).*")


class Model(MLXLM):
    """An MLX language model for Outlines that reports likelihoods. Get one from `load`.

    `model` is the network and `mlx_tokenizer` its tokenizer. Any thread may use it.
    """

    def __init__(self, engine: Engine, encoder: PromptEncoder, tokenizer: Any) -> None:
        # MLXLM.__init__ is passed over because it sets a pad token on the caller's tokenizer.
        self.model = engine.network.module
        self.mlx_tokenizer = tokenizer
        self.type_adapter = MLXLMTypeAdapter(tokenizer, tokenizer.has_chat_template)
        self._engine = engine
        self._encoder = encoder
        self._compiler = Compiler(encoder.vocabulary)
        self._toolbox = Toolbox(encoder)
        self._branch_cache = BranchCache(encoder, engine.prefix_cache)

    @functools.cached_property
    def tokenizer(self) -> TransformerTokenizer:  # type: ignore[override]
        """Outlines' view of the tokenizer, for custom logits processors."""
        return TransformerTokenizer(copy.deepcopy(self.mlx_tokenizer._tokenizer))

    @functools.cached_property
    def _worker(self) -> Worker:
        """Runs the calls of asyncio programs, and those of any server of this model."""
        return Worker(self._engine)

    @property
    def end_token_ids(self) -> frozenset[int]:
        """The tokens that end a generation."""
        return frozenset(self._encoder.vocabulary.end_tokens)

    @property
    def context_length(self) -> int | None:
        return self._engine.context_length

    @property
    def has_chat_template(self) -> bool:
        return self._encoder.template.exists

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
        """The memory that one batch's caches may take. Long rows run fewer at once."""
        return self._engine.batch_bytes

    @batch_bytes.setter
    def batch_bytes(self, size: int) -> None:
        if not is_integer(size) or size < 1:
            raise ValueError(f"batch_bytes must be a positive integer, not {size!r}")
        self._engine.batch_bytes = size

    @property
    def max_batch_size(self) -> int:
        """How many rows may share a pass. Until it is set, it follows the device and its memory."""
        return self._engine.max_batch_size

    @max_batch_size.setter
    def max_batch_size(self, size: int | None) -> None:
        if size is not None and not (is_integer(size) and size > 0):
            raise ValueError(f"max_batch_size must be a positive integer or None, not {size!r}")
        self._engine.chosen_batch_size = size and int(size)

    def __repr__(self) -> str:
        name = self.mlx_tokenizer.name_or_path or type(self.model).__module__
        return f"outlines_mlx.Model({name!r})"

    def compile(
        self,
        output_type: OutputType,
        *,
        extra_keys: bool = False,
        whitespace_pattern: str | None = None,
    ) -> Constraint:
        """Compile an output type now, or with options for JSON. Other calls compile as needed."""
        return self._compiler.compile(output_type, JsonStyle(extra_keys, whitespace_pattern))

    @overload
    def render(
        self,
        prompt: PromptLike,
        *,
        tokenize: Literal[False] = ...,
        **options: Unpack[RenderOptions],
    ) -> str: ...
    @overload
    def render(
        self, prompt: PromptLike, *, tokenize: Literal[True], **options: Unpack[RenderOptions]
    ) -> list[int]: ...
    def render(
        self, prompt: PromptLike, *, tokenize: bool = False, **options: Unpack[RenderOptions]
    ) -> str | list[int]:
        """What the model is fed before it writes: as text, or with `tokenize` as token ids."""
        _, parsed = self._prepare(None, self._parse(options, RenderOptions))
        encoded = self._encoder.encode(prompt, parsed)
        return list(encoded.tokens) if tokenize else self._encoder.show(encoded)

    # Generating

    def complete(
        self,
        prompt: PromptLike,
        output_type: OutputType | None = None,
        **options: Unpack[CompleteOptions],
    ) -> Completion:
        """Generate text, or a value of `output_type`, with the likelihood of every token.

        Greedy, unless `temperature`, `top_k`, `top_p` or `min_p` is given. `top_logprobs` lists
        alternatives, and `on_limit="close"` ends the output validly at `max_tokens`. With `tools`,
        the model may call those instead: see `tool_calls`. `docs/api.md` has every option.
        """
        Options.parse(options, CompleteOptions)  # A list of sources is for a batch.
        return only(self._complete([prompt], output_type, options))

    def complete_batch(
        self,
        prompts: Iterable[PromptLike],
        output_type: OutputType | None = None,
        *,
        return_errors: bool = False,
        **options: Unpack[CompleteOptions],
    ) -> list[Completion]:
        """`complete` for each prompt, in shared passes.

        If a row fails, its error is raised once all have run, and holds their `results`. With
        `return_errors` it takes the row's place instead.
        """
        prompts = list(rows_of(prompts))
        outcomes = self._complete(prompts, output_type, options)
        return collect(outcomes, len(prompts), return_errors)

    def iter_complete(
        self,
        prompts: Iterable[PromptLike],
        output_type: OutputType | None = None,
        *,
        return_errors: bool = False,
        **options: Unpack[CompleteOptions],
    ) -> Iterator[Completion]:
        """`complete_batch` for any iterable: lazily, in order and in bounded memory."""
        return lazily(self._complete(prompts, output_type, options), return_errors)

    def stream_tokens(
        self,
        prompt: PromptLike,
        output_type: OutputType | None = None,
        **options: Unpack[CompleteOptions],
    ) -> TokenStream:
        """`complete`, a token at a time."""
        return self._stream(prompt, output_type, options)

    # Scoring

    def score(
        self,
        text: TextLike,
        *,
        prompt: PromptLike | None = None,
        output_type: OutputType | None = None,
        **options: Unpack[ScoreOptions],
    ) -> Completion:
        """The likelihood of `text` (or token ids), on its own or as the answer to `prompt`.

        With a JSON `output_type` it has a `value` and `fields`, in any order of keys and spacing.
        """
        Options.parse(options, ScoreOptions)  # A list of sources is for a batch.
        return only(self._score([text], [prompt], output_type, options))

    def score_batch(
        self,
        texts: Iterable[TextLike],
        *,
        prompts: Iterable[PromptLike | None] | None = None,
        output_type: OutputType | None = None,
        return_errors: bool = False,
        **options: Unpack[ScoreOptions],
    ) -> list[Completion]:
        """`score` for each text, with errors as in `complete_batch`."""
        texts = list(rows_of(texts))
        return collect(self._score(texts, prompts, output_type, options), len(texts), return_errors)

    def iter_score(
        self,
        texts: Iterable[TextLike],
        *,
        prompts: Iterable[PromptLike | None] | None = None,
        output_type: OutputType | None = None,
        return_errors: bool = False,
        **options: Unpack[ScoreOptions],
    ) -> Iterator[Completion]:
        """`score_batch` for any iterable: lazily, in order and in bounded memory."""
        return lazily(self._score(texts, prompts, output_type, options), return_errors)

    # Ranking

    def rank(
        self, prompt: PromptLike, choices: OutputType, **options: Unpack[RankOptions]
    ) -> Ranking:
        """Order `choices` by the likelihood of each as the whole answer to `prompt`.

        `k` keeps the best few, `prior` corrects for a favourite label (see `estimate_prior`), `by`
        ranks by a mean instead of the sum, and `end` says whether stopping afterwards counts.
        """
        parsed = self._parse(options, RankOptions)
        return only(self._rank([prompt], self._compiler.compile_choices(choices), parsed))

    def rank_batch(
        self,
        prompts: Iterable[PromptLike],
        choices: OutputType | Iterable[OutputType],
        *,
        return_errors: bool = False,
        **options: Unpack[RankOptions],
    ) -> list[Ranking]:
        """`rank` for each prompt, with errors as in `complete_batch`.

        `choices` is one list for all prompts, or a list for each. `prior="batch"` estimates the
        prior from these prompts.
        """
        prompts, parsed = list(rows_of(prompts)), self._parse(options, RankOptions)
        if parsed.prior != "batch":
            outcomes = self._rank(prompts, choices, parsed)
            return collect(outcomes, len(prompts), return_errors)
        if len(prompts) < 2:
            raise ValueError('prior="batch" needs at least two prompts')
        outcomes = self._rank(prompts, choices, dataclasses.replace(parsed, prior=None, k=None))
        plain = collect(outcomes, len(prompts), return_errors=True)
        prior = mean_scores(each for each in plain if isinstance(each, Ranking))
        corrected = [with_prior(r, prior, parsed.k) if isinstance(r, Ranking) else r for r in plain]
        return collect(corrected, len(prompts), return_errors)

    def iter_rank(
        self,
        prompts: Iterable[PromptLike],
        choices: OutputType | Iterable[OutputType],
        *,
        return_errors: bool = False,
        **options: Unpack[RankOptions],
    ) -> Iterator[Ranking]:
        """`rank_batch` for any iterable: lazily, in order and in bounded memory."""
        parsed = self._parse(options, RankOptions)
        return lazily(self._rank(prompts, choices, parsed), return_errors)

    def estimate_prior(
        self, prompts: Iterable[PromptLike], choices: OutputType, **options: Unpack[RankOptions]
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
        self,
        prompt: PromptLike,
        output_type: OutputType | None,
        *,
        k: int,
        **options: Unpack[SearchOptions],
    ) -> Ranking:
        """The `k` likeliest distinct outputs of `output_type`, the end token counted."""
        return only(self._search([prompt], output_type, k, options))

    # Typed questions

    def decide(
        self,
        input: Input,
        questions: Mapping[str, Question],
        *,
        wording: Wording | None = None,
        **options: Unpack[PromptOptions],
    ) -> Decision:
        """Answer `questions` about text, JSON data or a chat, with a probability for each option.

        The input is read once, and no question sees another. `wording` replaces our words.
        """
        return only(self._decide([input], self._survey(questions, wording, options)))

    def decide_batch(
        self,
        inputs: Iterable[Input],
        questions: Mapping[str, Question],
        *,
        wording: Wording | None = None,
        return_errors: bool = False,
        **options: Unpack[PromptOptions],
    ) -> list[Decision]:
        """`decide` for each input, with errors as in `complete_batch`."""
        inputs = list(rows_of(inputs))
        outcomes = self._decide(inputs, self._survey(questions, wording, options))
        return collect(outcomes, len(inputs), return_errors)

    def iter_decide(
        self,
        inputs: Iterable[Input],
        questions: Mapping[str, Question],
        *,
        wording: Wording | None = None,
        return_errors: bool = False,
        **options: Unpack[PromptOptions],
    ) -> Iterator[Decision]:
        """`decide_batch` for any iterable: lazily, in order and in bounded memory."""
        survey = self._survey(questions, wording, options)
        return lazily(self._decide(rows_of(inputs), survey), return_errors)

    def render_questions(
        self,
        input: Input,
        questions: Mapping[str, Question],
        *,
        wording: Wording | None = None,
        **options: Unpack[PromptOptions],
    ) -> dict[str, list[str]]:
        """For each question, the prompts that `decide` asks it with."""
        return self._survey(questions, wording, options).render(input)

    def fit(
        self,
        texts: Iterable[Input],
        questions: Mapping[str, Question],
        truths: Iterable[object],
        *,
        max_error: float = 0.05,
        confidence: float = 0.95,
        min_recall: MinRecall | None = None,
        certify: tuple[Iterable[Input], Iterable[object]] | None = None,
        wording: Wording | None = None,
        **options: Unpack[PromptOptions],
    ) -> fitting.Decider:
        """Learn to answer `questions` from labelled texts. The network's weights stay as they are.

        A truth is a dict by question name. The promise is that of `calibrate`, and is certified on
        the rows `certify=(texts, truths)`, or else on a part of these.
        """
        promise = Promise.of(max_error, confidence)
        reader = self._reader(questions, wording, options)
        if certify is not None and not (isinstance(certify, tuple | list) and len(certify) == 2):
            raise TypeError(f"certify must be a pair (texts, truths), not {certify!r:.60}")
        to_certify = certify and paired(*certify, "texts to certify")
        rows = paired(texts, truths, "texts")
        return fitting.fit(reader, rows, to_certify, promise, min_recall=min_recall)

    def load_decider(
        self, path: PathLike, questions: Mapping[str, Question] | None = None
    ) -> fitting.Decider:
        """Open what `Decider.save` wrote. It must be of this model, and of `questions` if given."""
        return fitting.load_decider(path, questions, self._reader)

    # For asyncio programs. Concurrent calls share passes, and cancelling one stops its work.

    async def acomplete(
        self,
        prompt: PromptLike,
        output_type: OutputType | None = None,
        **options: Unpack[CompleteOptions],
    ) -> Completion:
        """`complete`, without blocking the event loop."""

        def prepare() -> Request:
            language, parsed = self._prepare(output_type, self._parse(options, CompleteOptions))
            encoded = self._encoder.encode(prompt, parsed, constrained=language is not None)
            return self._request(functools.partial(_generate, language=language), encoded, parsed)

        (completion,) = await self._worker.results([await asyncio.to_thread(prepare)])
        return completion

    async def arank(
        self, prompt: PromptLike, choices: OutputType, **options: Unpack[RankOptions]
    ) -> Ranking:
        """`rank`, without blocking the event loop."""

        def prepare() -> Request:
            constraint = self._compiler.compile_choices(choices)
            language, parsed = self._prepare(constraint, self._parse(options, RankOptions))
            encoded = self._encoder.encode(prompt, parsed, constrained=True)
            return self._request(functools.partial(_rank, language=language), encoded, parsed)

        (ranking,) = await self._worker.results([await asyncio.to_thread(prepare)])
        return ranking

    async def adecide(
        self,
        input: Input,
        questions: Mapping[str, Question],
        *,
        wording: Wording | None = None,
        **options: Unpack[PromptOptions],
    ) -> Decision:
        """`decide`, without blocking the event loop."""

        def prepare() -> tuple[Survey, list[Request]]:
            survey = self._survey(questions, wording, options)
            context = survey.context(input)
            return survey, [survey.request(lambda: context), *survey.prior_requests()]

        survey, requests = await asyncio.to_thread(prepare)
        reply, *_ = await self._worker.results(requests)
        return survey.decision(reply)

    # Policies of your own

    def run(
        self, policy: CustomPolicy[Result], prompt: PromptLike, **options: Unpack[PromptOptions]
    ) -> Result:
        """What `policy` returns: a generator that gets the prompt's ids, and yields `Probe`s."""
        return only(self._run(policy, [prompt], options))

    def run_batch(
        self,
        policy: CustomPolicy[Result],
        prompts: Iterable[PromptLike],
        *,
        return_errors: bool = False,
        **options: Unpack[PromptOptions],
    ) -> list[Result]:
        """`run` for each prompt, in shared passes, with errors as in `complete_batch`."""
        prompts = list(rows_of(prompts))
        return collect(self._run(policy, prompts, options), len(prompts), return_errors)

    # From a call to its policy

    def _complete(
        self,
        prompts: Iterable[PromptLike],
        output_type: OutputType | None,
        given: Mapping[str, object],
        samples: int = 1,
    ) -> Iterator[Completion | Exception]:
        given, sources = batches.split_sources(given)
        language, options = self._prepare(output_type, self._parse(given, CompleteOptions))
        is_stateful = any(hasattr(each, "reset") for each in options.logits_processors)
        policy = functools.partial(_generate, language=language)
        requests = (
            self._request(policy, prompt, own, sample=sample, is_free=language is None)
            for prompt, own in batches.with_sources(rows_of(prompts), sources, options)
            for sample in range(samples)
        )
        return batches.in_order(self._engine, requests, one_at_a_time=is_stateful)

    def _stream(
        self,
        prompt: PromptLike,
        output_type: OutputType | None,
        given: Mapping[str, object],
        sample: int = 0,
    ) -> TokenStream:
        language, options = self._prepare(output_type, self._parse(given, CompleteOptions))
        policy = functools.partial(generate, language=language)
        details = {"sample": sample, "is_free": language is None, "streams": True}
        return TokenStream(self._engine, self._request(policy, prompt, options, **details))

    def _score(
        self,
        texts: Iterable[TextLike],
        prompts: Iterable[PromptLike | None] | None,
        output_type: OutputType | None,
        given: Mapping[str, object],
    ) -> Iterator[Completion | Exception]:
        given, sources = batches.split_sources(given)
        options = self._parse(given, ScoreOptions)
        language, _ = self._prepare(output_type, dataclasses.replace(options, end=None))
        if language and not (language.is_json or language.is_quote):
            raise ValueError("output_type gives a scored text its fields, so it must be JSON")
        policy = functools.partial(score_record, language=language) if language else score
        pairs: Iterable[tuple[TextLike, Any]] = zip(rows_of(texts), itertools.repeat(None))
        if prompts is not None:
            pairs = batches.paired(rows_of(texts), rows_of(prompts), "texts and prompts")

        def request(pair: tuple[TextLike, PromptLike | None], own: Options) -> Request:
            before = Prompt([]) if pair[1] is None else pair[1]
            return self._request(lambda task: policy(task, pair[0]), before, own, is_free=True)

        rows = batches.with_sources(pairs, sources, options)
        return batches.in_order(self._engine, itertools.starmap(request, rows))

    def _rank(
        self, prompts: Iterable[PromptLike], choices: Any, options: Options
    ) -> Iterator[Ranking | Exception]:
        """`choices` is one list for all prompts, or a list for each."""
        prepare = functools.lru_cache(16)(lambda constraint: self._prepare(constraint, options))
        choices, is_each = batches.peek_at_choices(choices)
        if is_each:
            pairs = batches.paired(rows_of(prompts), choices, "prompts and lists of choices")
        else:
            prepare(shared := self._compiler.compile_choices(choices))
            pairs = zip(rows_of(prompts), itertools.repeat(shared))

        def request(prompt: PromptLike, own: OutputType) -> Request:
            def policy(task: Task) -> Policy[Ranking]:
                # Compiled inside the job, so that bad choices fail one row.
                language, checked = prepare(self._compiler.compile_choices(own))
                return _rank(dataclasses.replace(task, options=checked), language)

            return self._request(policy, prompt, options)

        return batches.in_order(self._engine, itertools.starmap(request, pairs))

    def _search(
        self,
        prompts: Iterable[PromptLike],
        output_type: OutputType | None,
        k: int,
        given: Mapping[str, object],
    ) -> Iterator[Ranking | Exception]:
        if not is_integer(k) or k < 1:
            raise ValueError(f"k must be an integer of at least 1, not {k!r}")
        wanted = _ANY_TEXT if output_type is None else output_type
        language, options = self._prepare(wanted, self._parse(given, SearchOptions))
        assert language is not None
        policy = functools.partial(search, language=language, k=k)
        return batches.in_order(self._engine, (self._request(policy, p, options) for p in prompts))

    def _survey(
        self, questions: object, wording: Wording | None, given: Mapping[str, object]
    ) -> Survey:
        _, options = self._prepare(None, self._parse(given, PromptOptions))
        return Survey(self._branch_cache, check_questions(questions), wording, options)

    def _decide(self, inputs: Iterable[Input], survey: Survey) -> Iterator[Decision | Exception]:
        contexts = (functools.partial(survey.context, each) for each in inputs)
        return fitting.decisions(self._engine, survey, contexts)

    def _reader(
        self, questions: object, wording: Wording | None, given: Mapping[str, object]
    ) -> fitting.Reader:
        _, options = self._prepare(None, self._parse(given, PromptOptions))
        asked = check_questions(questions)
        return fitting.Reader(
            self._engine, self._branch_cache, asked, wording or Wording(), options
        )

    def _run(
        self, custom: CustomPolicy[Result], prompts: list[PromptLike], given: Mapping[str, object]
    ) -> Iterator[Result | Exception]:
        _, options = self._prepare(None, self._parse(given, PromptOptions))
        policy = functools.partial(run_custom, policy=custom)
        return batches.in_order(self._engine, (self._request(policy, p, options) for p in prompts))

    def _parse(self, given: Mapping[str, Any], accepted: type) -> Options:
        """Turning on the template's own switch asks for reasoning, as `thinking` does."""
        options, format = Options.parse(given, accepted), self._encoder.format
        is_switched_on = format.switch.position(options.template_kwargs) and format.reasoning
        if not is_switched_on or options.thinking or "thinking" not in accepted.__annotations__:
            return options
        if given.get("thinking") is not None:
            raise ValueError("thinking is off, but template_kwargs switch it on")
        return dataclasses.replace(options, thinking=DEFAULT_THINKING_BUDGET)

    def _prepare(
        self, output_type: OutputType | None, options: Options
    ) -> tuple[Language | None, Options]:
        """Compile and check. A content-free prompt as prior is replaced by the scores it gives."""
        constraint = None if output_type is None else self._compiler.compile(output_type)
        language = None if constraint is None else language_of(constraint)
        options = self._toolbox.prepare(options)
        check_options(options, language, self._encoder)
        if options.prior is None or isinstance(options.prior, Mapping):
            return language, options
        plain = dataclasses.replace(options, prior=None, k=None, top_logprobs=0)
        if options.tools:
            raise ValueError("with tools, a prior must be scores, as estimate_prior gives them")
        prior = mean_scores([only(self._rank([options.prior], constraint, plain))])
        return language, dataclasses.replace(options, prior=prior)

    def _request(
        self,
        policy: Callable[[Task], Policy[Any]],
        prompt: PromptLike | Prompt,
        options: Options,
        **details: Any,
    ) -> Request:
        """Nothing is tokenised until the job starts, so a bad prompt fails its own row alone."""

        def start(progress: Progress) -> Policy[Any]:
            task = Task.begin(self._encoder, prompt, options, progress, **details)
            return (yield from policy(task))

        return start

    # Outlines 1.x: `model(prompt, T)`, `batch` and `stream` build a generator, which calls these.

    def _outlines_processor(self, output_type: Any, backend: str | None) -> Any:
        if output_type is None:
            return None
        if backend == "xgrammar":
            warn("xgrammar needs PyTorch; llguidance computes its masks")
            backend = "llguidance"
        constraint = self._compiler.compile(output_type, backend=backend)
        return ConstraintProcessor(constraint, self._encoder.vocabulary)

    def _from_processor(self, processor: Any, options: dict[str, Any]) -> Any:
        """The output type that `processor` stands for. Any other processor joins the options."""
        batches.refuse_tools(options)
        if language := language_in(processor):
            return self._compiler.bind(language)
        if hasattr(processor, "reset"):
            options["logits_processors"] = [processor, *(options.get("logits_processors") or ())]
            return None
        return processor

    def generate(self, model_input: Any, output_type: Any = None, **options: Any) -> str:
        output_type = self._from_processor(output_type, options)
        return text_of(self.complete(model_input, output_type, **options), options)

    def generate_batch(
        self, model_input: Any, output_type: Any = None, **options: Any
    ) -> list[Any]:
        output_type = self._from_processor(output_type, options)
        results = self.complete_batch(model_input, output_type, **options)
        return [
            text_of(each, options, f"row {index}: ") if isinstance(each, Completion) else each
            for index, each in enumerate(results)
        ]

    def generate_stream(
        self, model_input: Any, output_type: Any = None, **options: Any
    ) -> Iterator[str]:
        output_type = self._from_processor(output_type, options)
        return stream_text(self.stream_tokens(model_input, output_type, **options), options)


def _generate(task: Task, language: Language | None) -> Policy[Completion]:
    for processor in task.options.logits_processors:
        if hasattr(processor, "reset"):
            processor.reset()
    return generate(task, language)


def _rank(task: Task, language: Language | None) -> Policy[Ranking]:
    assert language is not None
    task = yield from think(task)
    yield from pause_before_ranking(language)
    return (yield from rank(task, language, task.options.k))
