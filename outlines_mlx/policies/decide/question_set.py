"""Asking a set of questions about one input after another."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence

from ...chat.prompts import Prompt
from ...engine.protocol import ForwardRequest, HiddenResult, Policy, Progress, Request
from ...errors import ContextLengthError
from ...options import Options
from ...questions import Input, Question, Wording, input_text, label_of
from ...results import Decision, Usage
from ...results.decision import digest, named_origins, plain
from ...tokens.vocabulary import shared_length
from ..context import RequestContext
from ..features import QUESTION_NODES_AT_ONCE, FeatureExtractor, merged
from ..scorer import CandidateScorer
from .branches import Branch, BranchCache, Frame
from .variants import PromptVariant, Scores, answer_to, fill, variants_of


class QuestionSet:
    """Run the `prior_requests` once, and then `decide` for the `context` of each input."""

    def __init__(
        self,
        cache: BranchCache,
        questions: Mapping[str, Question],
        wording: Wording,
        options: Options,
    ) -> None:
        self._cache, self._encoder = cache, cache.encoder
        self._questions, self._wording = questions, wording
        self._frame = Frame.of(self._encoder, self._wording, options)
        self._branches: dict[PromptVariant, Branch] = {}
        self._variants = {name: self._plan(name, question) for name, question in questions.items()}
        self._depth = max(branch.depth for branch in self._branches.values())
        self._priors: dict[PromptVariant, Sequence[float]] = {}
        is_chat = options.chat is not False and self._encoder.template.exists
        shared = digest([dataclasses.asdict(self._wording), is_chat, options.template_kwargs])
        self._origins = {
            name: {**self._encoder.origin, "wording": shared, "question": question_digest(it)}
            for name, it in questions.items()
        }

    @property
    def origin(self) -> dict[str, object]:
        return named_origins(self._origins)

    def prefix(self) -> list[int]:
        """The tokens before the input, less the last, which the input may change."""
        empty, word = self._tokens_around(""), self._tokens_around("A")
        return word[: max(0, shared_length(empty, word) - 1)]

    def suffix(self, asked: str) -> tuple[int, ...]:
        """The tokens from an input's context, through these words, to the answer."""
        variant = PromptVariant(asked, (self._wording.yes, self._wording.no))
        return self._cache.branch(self._frame, variant).stem

    def context(self, given: Input) -> list[int]:
        """The tokens that all questions follow."""
        text = input_text(given)
        self._encoder.check_size("the input", text)
        tokens = self._tokens_around(text)
        self._encoder.check_fits("the input with its longest question", len(tokens) + self._depth)
        return tokens

    def prior_requests(self) -> list[Request]:
        """The job that asks about an empty input, unless the model has been asked all of it."""
        if not self._wording.content_free_prior:
            return []
        context = self._tokens_around("")
        key = functools.partial(_prior_key, tuple(context), self._frame)
        known = {variant: self._cache.prior(key(variant)) for variant in self._branches}
        self._priors |= {variant: prior for variant, prior in known.items() if prior}
        missing = {
            variant: self._branches[variant] for variant, prior in known.items() if not prior
        }

        def start(progress: Progress) -> Policy[None]:
            priors, _, _ = yield from self._score(context, missing, progress)
            self._priors |= priors
            for variant, scores in priors.items():
                self._cache.keep_prior(key(variant), scores)

        return [start] if missing else []

    def decide(self, context: list[int], progress: Progress) -> Policy[Decision]:
        decision, _ = yield from self.decide_and_extract(context, progress, None)
        return decision

    def decide_and_extract(
        self, context: list[int], progress: Progress, extractor: FeatureExtractor | None
    ) -> Policy[tuple[Decision, HiddenResult]]:
        """The hidden states come from the passes that score the labels."""
        scores, hidden, usage = yield from self._score(context, self._branches, progress, extractor)
        answers = {
            name: dataclasses.replace(
                answer_to(question, self._variants[name], scores, self._priors),
                _origin=self._origins[name],
            )
            for name, question in self._questions.items()
        }
        return Decision(answers, usage), hidden

    def render(self, given: Input) -> dict[str, list[str]]:
        tokens, frame = self.context(given), self._frame
        head = self._encoder.show(Prompt(tokens, text=self._text_around(input_text(given))))
        tail = frame.after + frame.begun.rstrip(" ")
        return {
            name: [head + it.text + tail for it in variants]
            for name, variants in self._variants.items()
        }

    def _plan(self, name: str, question: Question) -> list[PromptVariant]:
        """The question's variants. Options are not listed if they would crowd out the input."""
        size = self._encoder.context_length
        for may_list in (True, False):
            variants = variants_of(question, self._wording, may_list)
            is_last = not may_list or question.kind != "choice"
            try:
                branches = {
                    variant: self._cache.branch(self._frame, variant) for variant in variants
                }
                depth = max(branch.depth for branch in branches.values())
                self._encoder.check_fits("it", depth)
            except ContextLengthError as error:
                if is_last:
                    raise ContextLengthError(
                        f"the question {name!r} is too long: {error}"
                    ) from None
                continue
            if is_last or not size or depth <= size // 2:
                break
        self._branches |= branches
        return variants

    def _text_around(self, text: str) -> str:
        shown = fill(self._wording.input, input=text)
        return self._frame.before + self._encoder.with_pictures(shown)

    def _tokens_around(self, text: str) -> list[int]:
        # How a line break is tokenised can depend on whether a word follows it, and one will.
        whole = self._text_around(text)
        *tokens, last = self._encoder.encode_rendered(whole + "Q")
        is_apart = tokens and self._encoder.vocabulary.spellings[last] == b"Q"
        return tokens if is_apart else self._encoder.encode_rendered(whole or "\n")

    def _score(
        self,
        context: list[int],
        branches: Mapping[PromptVariant, Branch],
        progress: Progress,
        extractor: FeatureExtractor | None = None,
    ) -> Policy[tuple[Scores, HiddenResult, Usage]]:
        """One request, in which every variant branches from the input."""
        suffixes = extractor.suffixes if extractor else []
        stems = sorted({*suffixes, *(branch.stem for branch in branches.values())})
        # What all stems share is a plain sequence. Each keeps a token, to be a branch at all.
        shared = min(shared_length(stems[0], stems[-1]), min(map(len, stems)) - 1)
        trunk = [*context, *stems[0][:shared]]
        ctx = RequestContext.begin(self._encoder, Prompt(trunk), Options(), progress)
        scorers = {
            variant: CandidateScorer(ctx, dict(enumerate(branch.spellings)))
            for variant, branch in branches.items()
        }
        queries = [
            query
            for variant, scorer in scorers.items()
            for query in scorer.forward(trunk, stem=branches[variant].stem[shared:]).queries
        ]
        hidden_queries = extractor.queries(context, shared) if extractor else []
        fed = sum(len(b) - shared_length(a, b) for a, b in itertools.pairwise([(), *stems]))
        reserve = min(fed + len(queries), 2 * self._depth + QUESTION_NODES_AT_ONCE)
        forward = ForwardRequest(
            trunk, [*hidden_queries, *queries], reserve, nodes_at_once=QUESTION_NODES_AT_ONCE
        )
        results = iter((yield forward))

        hidden = merged(itertools.islice(results, len(hidden_queries)))
        for scorer in scorers.values():
            scorer.add_results(results)
        scores = {variant: list(scorer.logprobs().values()) for variant, scorer in scorers.items()}
        usage = Usage(len(context) + fed, progress.cached_tokens, 0, progress.forward_passes, 1)
        return scores, hidden, usage


def question_digest(question: Question) -> str:
    options = [[label_of(value), about] for value, about in question.options.items()]
    ordered = options if question.kind == "score" else sorted(options)
    examples = [[given, str(plain(value))] for given, value in question.examples]
    return digest([question.kind, question.text, ordered, examples])


def _prior_key(context: tuple[int, ...], frame: Frame, variant: PromptVariant) -> object:
    return context, frame.after, frame.begun, variant
