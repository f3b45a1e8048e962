"""The Outlines model, with every public call. Each builds a task, and runs it on its rows."""

from __future__ import annotations

import asyncio
import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, Unpack, overload

from outlines.models.mlxlm import MLXLM, MLXLMTypeAdapter
from outlines.models.transformers import TransformerTokenizer

from . import fitting
from .batches import collect, lazily, only, peek_at_choices, rows_of, split_sources
from .calibration.guarantees import Promise
from .calibration.recall import MinRecall
from .calibration.stored import PathLike
from .calibration.truths import paired
from .chat.prompts import PromptEncoder
from .compat.processor import ConstraintProcessor, language_in
from .constraints.constraint import Constraint
from .constraints.output_types import OutputType
from .constraints.schema.compiling import JsonStyle
from .engine.engine import Engine
from .engine.protocol import Result
from .errors import warn
from .options import (
    CompleteOptions,
    Options,
    PromptLike,
    PromptOptions,
    RankOptions,
    RenderOptions,
    ScoreOptions,
    SearchOptions,
    TextLike,
)
from .origins import BATCH_PRIOR
from .policies.custom import CustomPolicy
from .policies.priors import mean_scores, with_prior
from .questions import Input, Question, Wording
from .results import Completion, Decision, Extraction, Ranking
from .running import TokenStream, arun, run
from .runtime import Runtime
from .tasks import Decide, Extract, Generate, Rank, RunPolicy, Score, Search
from .tasks.extract import DocumentLike, ExtractOptions
from .tasks.rank import RankEach
from .texts import refuse_tools, stream_text, text_of


class Model(Runtime, MLXLM):
    """An MLX language model for Outlines that reports likelihoods. Get one from `load`.

    `model` is the network and `mlx_tokenizer` its tokenizer. Any thread may use it.
    """

    def __init__(self, engine: Engine, encoder: PromptEncoder, tokenizer: Any) -> None:
        # MLXLM.__init__ is passed over because it sets a pad token on the caller's tokenizer.
        Runtime.__init__(self, engine, encoder)
        self.model = engine.network.module
        self.mlx_tokenizer = tokenizer
        self.type_adapter = MLXLMTypeAdapter(tokenizer, tokenizer.has_chat_template)

    @functools.cached_property
    def tokenizer(self) -> TransformerTokenizer:  # type: ignore[override]
        """Outlines' view of the tokenizer, for custom logits processors."""
        return TransformerTokenizer(copy.deepcopy(self.mlx_tokenizer._tokenizer))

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
        Options.parse(options, RenderOptions)
        encoded = Generate(self, **options).encode(prompt)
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
        return only(run(Generate(self, output_type, **options), [prompt]))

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
        outcomes = self.iter_complete(prompts, output_type, return_errors=True, **options)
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
        shared, own = split_sources(options)
        return lazily(run(Generate(self, output_type, **shared), prompts, own), return_errors)

    def stream_tokens(
        self,
        prompt: PromptLike,
        output_type: OutputType | None = None,
        **options: Unpack[CompleteOptions],
    ) -> TokenStream:
        """`complete`, a token at a time."""
        return TokenStream(Generate(self, output_type, **options), prompt)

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
        return only(run(Score(self, output_type, **options), [text], {"prompt": [prompt]}))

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
        outcomes = self.iter_score(
            texts, prompts=prompts, output_type=output_type, return_errors=True, **options
        )
        return collect(outcomes, len(texts), return_errors)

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
        shared, own = split_sources(options)
        if prompts is not None:
            own["prompt"] = prompts
        return lazily(run(Score(self, output_type, **shared), texts, own), return_errors)

    # Ranking

    def rank(
        self, prompt: PromptLike, choices: OutputType, **options: Unpack[RankOptions]
    ) -> Ranking:
        """Order `choices` by the likelihood of each as the whole answer to `prompt`.

        `k` keeps the best few, `prior` corrects for a favourite label (see `estimate_prior`), `by`
        ranks by a mean instead of the sum, and `end` says whether stopping afterwards counts.
        """
        return only(run(Rank(self, choices, **options), [prompt]))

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
        prompts, parsed = list(rows_of(prompts)), Options.parse(options, RankOptions)
        if parsed.prior != "batch":
            outcomes = self.iter_rank(prompts, choices, return_errors=True, **options)
            return collect(outcomes, len(prompts), return_errors)
        if len(prompts) < 2:
            raise ValueError('prior="batch" needs at least two prompts')
        options["prior"] = options["k"] = None
        plain = self.rank_batch(prompts, choices, return_errors=True, **options)
        prior = mean_scores(each for each in plain if isinstance(each, Ranking))
        stamp: dict[str, object] = {"prior": "batch"}
        if all(len(each) == len(prior) for each in plain if isinstance(each, Ranking)):
            stamp[BATCH_PRIOR] = prior  # Choices that rows do not share may be users' text.
        corrected = [
            with_prior(r, prior, parsed.k, stamp) if isinstance(r, Ranking) else r for r in plain
        ]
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
        choices, is_each = peek_at_choices(choices)
        if is_each:
            outcomes = run(RankEach(self, **options), prompts, {"choices": choices})
        else:
            outcomes = run(Rank(self, choices, **options), prompts)
        return lazily(outcomes, return_errors)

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
        return only(run(Search(self, output_type, k, **options), [prompt]))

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
        return only(run(Decide(self, questions, wording, **options), [input]))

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
        outcomes = run(Decide(self, questions, wording, **options), inputs)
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
        return lazily(run(Decide(self, questions, wording, **options), inputs), return_errors)

    def render_questions(
        self,
        input: Input,
        questions: Mapping[str, Question],
        *,
        wording: Wording | None = None,
        **options: Unpack[PromptOptions],
    ) -> dict[str, list[str]]:
        """For each question, the prompts that `decide` asks it with."""
        return Decide(self, questions, wording, **options).prompts.render(input)

    @overload
    def fit(  # type: ignore[overload-overlap]  # A JSON Schema is a mapping too.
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
        encoder: PathLike | None = None,
        **options: Unpack[PromptOptions],
    ) -> fitting.Decider: ...
    @overload
    def fit(
        self,
        texts: Iterable[DocumentLike],
        questions: OutputType,
        truths: Iterable[object],
        *,
        max_error: float = 0.05,
        confidence: float = 0.95,
        min_recall: MinRecall | None = None,
        certify: tuple[Iterable[DocumentLike], Iterable[object]] | None = None,
        **options: Unpack[ExtractOptions],
    ) -> fitting.Extractor: ...
    def fit(
        self,
        texts: Iterable[Any],
        questions: Any,
        truths: Iterable[object],
        *,
        max_error: float = 0.05,
        confidence: float = 0.95,
        min_recall: MinRecall | None = None,
        certify: tuple[Iterable[Any], Iterable[object]] | None = None,
        wording: Any = None,
        encoder: PathLike | None = None,
        **options: Any,
    ) -> fitting.Decider | fitting.Extractor:
        """Learn to answer `questions` from labelled texts. The network's weights stay as they are.

        A truth is a dict by question name. The promise is that of `calibrate`, and is certified on
        the rows `certify=(texts, truths)`, or else on a part of these. Given a schema in place of
        questions, it learns to `extract` the right records from documents.
        """
        promise = Promise.of(max_error, confidence)
        if certify is not None and not (isinstance(certify, tuple | list) and len(certify) == 2):
            raise TypeError(f"certify must be a pair (texts, truths), not {certify!r:.60}")
        to_certify = certify and paired(*certify, "texts to certify")
        rows = paired(texts, truths, "texts")
        if fitting.is_schema(questions):
            if encoder is not None:
                raise TypeError("an encoder is for questions, and not for a schema")
            given = rows, to_certify, promise, min_recall
            return fitting.fit_extractor(self, questions, options | {"wording": wording}, *given)
        task = Decide(self, questions, wording, **options)
        return fitting.fit(task, rows, to_certify, promise, min_recall=min_recall, encoder=encoder)

    def load_decider(
        self, path: PathLike, questions: Mapping[str, Question] | None = None
    ) -> fitting.Decider:
        """Open what `Decider.save` wrote. It must be of this model, and of `questions` if given."""
        return fitting.load_decider(self, path, questions)

    def labelling(
        self,
        texts: Iterable[Input],
        questions: Mapping[str, Question],
        *,
        max_error: float = 0.05,
        confidence: float = 0.95,
        min_recall: MinRecall | None = None,
        encoder: PathLike | None = None,
        teacher: str | None = None,
        seed: int = 0,
        wording: Wording | None = None,
        **options: Unpack[PromptOptions],
    ) -> fitting.Labelling:
        """Read unlabelled texts once, and pick the rows to label until a decider is certified.

        If a model is to give the labels, name it as `teacher`: all that is made of them says so.
        """
        promise, task = (
            Promise.of(max_error, confidence),
            Decide(self, questions, wording, **options),
        )
        terms = promise, min_recall, encoder, teacher, seed
        return fitting.begin_labelling(task, list(rows_of(texts)), *terms)

    def load_labelling(
        self, path: PathLike, questions: Mapping[str, Question] | None = None
    ) -> fitting.Labelling:
        """Go on with what `Labelling.save` wrote, on the terms of `load_decider`."""
        return fitting.load_labelling(self, path, questions)

    def load_extractor(
        self, path: PathLike, output_type: OutputType | None = None
    ) -> fitting.Extractor:
        """Open what `Extractor.save` wrote. Without `output_type`, values are plain JSON data."""
        return fitting.load_extractor(self, path, output_type)

    # Extracting

    def extract(
        self, document: DocumentLike, output_type: OutputType, **options: Unpack[ExtractOptions]
    ) -> Extraction:
        """A record from a text, or a file's `Path`, of any length.

        Each value is one that the document has, and comes with its place and its confidence.
        """
        return only(run(Extract(self, output_type, **options), [document]))

    def extract_batch(
        self,
        documents: Iterable[DocumentLike],
        output_type: OutputType,
        *,
        return_errors: bool = False,
        **options: Unpack[ExtractOptions],
    ) -> list[Extraction]:
        """`extract` for each document, with errors as in `complete_batch`."""
        documents = list(rows_of(documents))
        outcomes = run(Extract(self, output_type, **options), documents)
        return collect(outcomes, len(documents), return_errors)

    def iter_extract(
        self,
        documents: Iterable[DocumentLike],
        output_type: OutputType,
        *,
        return_errors: bool = False,
        **options: Unpack[ExtractOptions],
    ) -> Iterator[Extraction]:
        """`extract_batch` for any iterable: lazily, in order and in bounded memory."""
        return lazily(run(Extract(self, output_type, **options), documents), return_errors)

    def render_extraction(
        self, document: DocumentLike, output_type: OutputType, **options: Unpack[ExtractOptions]
    ) -> dict[str, list[str]]:
        """For each field, the prompts that `extract` asks for it with: one for each window."""
        return Extract(self, output_type, **options).render(document)

    # For asyncio programs. Concurrent calls share passes, and cancelling one stops its work.

    async def acomplete(
        self,
        prompt: PromptLike,
        output_type: OutputType | None = None,
        **options: Unpack[CompleteOptions],
    ) -> Completion:
        """`complete`, without blocking the event loop."""
        return await arun(await asyncio.to_thread(Generate, self, output_type, **options), prompt)

    async def arank(
        self, prompt: PromptLike, choices: OutputType, **options: Unpack[RankOptions]
    ) -> Ranking:
        """`rank`, without blocking the event loop."""
        return await arun(await asyncio.to_thread(Rank, self, choices, **options), prompt)

    async def adecide(
        self,
        input: Input,
        questions: Mapping[str, Question],
        *,
        wording: Wording | None = None,
        **options: Unpack[PromptOptions],
    ) -> Decision:
        """`decide`, without blocking the event loop."""
        task = await asyncio.to_thread(Decide, self, questions, wording, **options)
        return await arun(task, input)

    async def aextract(
        self, document: DocumentLike, output_type: OutputType, **options: Unpack[ExtractOptions]
    ) -> Extraction:
        """`extract`, without blocking the event loop."""
        return await arun(await asyncio.to_thread(Extract, self, output_type, **options), document)

    # Policies of your own

    def run(
        self, policy: CustomPolicy[Result], prompt: PromptLike, **options: Unpack[PromptOptions]
    ) -> Result:
        """What `policy` returns: a generator that gets the prompt's ids, and yields `Probe`s."""
        return only(run(RunPolicy(self, policy, **options), [prompt]))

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
        return collect(
            run(RunPolicy(self, policy, **options), prompts), len(prompts), return_errors
        )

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
        refuse_tools(options)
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
