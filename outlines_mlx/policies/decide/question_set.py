"""Asking a set of questions about one input after another."""

import dataclasses
import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...chat.prompts import Prompt
from ...engine.protocol import HiddenResult, Policy, Progress, Request
from ...errors import ContextLengthError
from ...options import Options
from ...origins import LAYOUT_FIELDS, layout_entry
from ...questions import Input, Question, Wording, input_text, label_of
from ...results import Decision, Usage
from ...results.decision import digest, named_origins, plain
from ...tokens.vocabulary import shared_length
from ..context import RequestContext
from ..features import FeatureExtractor
from .branches import Branch, BranchCache, Frame
from .scoring import Reading, score
from .variants import (
    PromptVariant,
    Scores,
    Stakes,
    answer_to,
    fill,
    leading_variants_of,
    stakes_of,
    variants_of,
)

# To spare fewer tokens or nodes than these is not worth a pass, nor any loss of exactness.
_FEWEST_MOVED = 20
_FEWEST_ABRIDGED = 12

Variants = Sequence[PromptVariant]


class _Plan(NamedTuple):
    """How a question is put: before an input of up to `longest` tokens, and else after it."""

    after: Variants
    before: Variants = ()
    longest: int = -1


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
        self._empty = self._tokens_around("")
        self._openings = {"": self._opening("")}
        self._plans = {name: self._plan(name, question) for name, question in questions.items()}
        self._branches = {
            variant: self._branch(variant)
            for plan in self._plans.values()
            for variant in (*plan.before, *plan.after)
        }
        self._depth = max(
            self._branches[it].depth for plan in self._plans.values() for it in plan.after
        )
        self._priors: dict[PromptVariant, Scores] = {}
        is_chat = options.chat is not False and self._encoder.template.exists
        words = {n: it for n, it in dataclasses.asdict(wording).items() if n not in LAYOUT_FIELDS}
        shared = {
            **self._encoder.origin,
            "wording": digest([words, is_chat, options.template_kwargs]),
        }
        self._origins = {
            name: {**shared, "question": question_digest(it), **self._layout(name)}
            for name, it in questions.items()
        }

    @property
    def origin(self) -> dict[str, object]:
        return named_origins(self._origins)

    def prefix(self) -> list[int]:
        """The tokens before the input, less the last, which the input may change."""
        return self._openings[""]

    def suffix(self, asked: str) -> tuple[int, ...]:
        """The tokens from an input's context, through these words, to the answer."""
        variant = PromptVariant(asked, (self._wording.yes, self._wording.no))
        return self._branch(variant).stem

    def context(self, given: Input) -> list[int]:
        """The tokens up to the input's end, if no question stands before it."""
        text = input_text(given)
        self._encoder.check_size("the input", text)
        tokens = self._tokens_around(text)
        self._encoder.check_fits("the input with its longest question", len(tokens) + self._depth)
        return tokens

    def prior_requests(self) -> list[Request]:
        """The job that asks about an empty input, unless the model has been asked all of it."""
        if not self._wording.content_free_prior:
            return []
        key = functools.partial(_prior_key, tuple(self._empty), self._frame)
        known = {variant: self._cache.prior(key(variant)) for variant in self._branches}
        self._priors |= {variant: prior for variant, prior in known.items() if prior}
        missing = [variant for variant, prior in known.items() if not prior]

        def start(progress: Progress) -> Policy[None]:
            scores, _, _ = yield from self._score(
                self._empty, {"": missing}, progress, prunes=False
            )
            self._priors |= scores[""]
            for variant, prior in scores[""].items():
                self._cache.keep_prior(key(variant), prior)

        return [start] if missing else []

    def decide(self, context: list[int], progress: Progress) -> Policy[Decision]:
        decision, _ = yield from self.decide_and_extract(context, progress, None)
        return decision

    def decide_and_extract(
        self, context: list[int], progress: Progress, extractor: FeatureExtractor | None
    ) -> Policy[tuple[Decision, HiddenResult]]:
        """The hidden states come from the passes that score the labels, if those read the same."""
        asked = self._variants_for(context)
        scores, hidden, usage = yield from self._score(context, asked, progress, extractor)
        answers = {
            name: dataclasses.replace(
                answer_to(question, asked[name], scores[name], self._priors),
                _origin=self._origins[name],
            )
            for name, question in self._questions.items()
        }
        return Decision(answers, usage), hidden

    def render(self, given: Input) -> dict[str, list[str]]:
        context, text, frame = self.context(given), input_text(given), self._frame

        def shown(variant: PromptVariant) -> str:
            start = self._encoder.show(Prompt(context, text=self._text_around(text, variant.head)))
            return start + variant.text + frame.after + frame.begun.rstrip(" ")

        return {name: list(map(shown, own)) for name, own in self._variants_for(context).items()}

    def _variants_for(self, context: list[int]) -> dict[str, Variants]:
        """A picture is never read twice, nor a text that has joined a token of the prefix."""
        prefix = self.prefix()
        can_move = context[: len(prefix)] == prefix and all(type(it) is int for it in context)
        length = max(0, len(context) - len(self._empty)) if can_move else math.inf
        return {
            name: plan.before if length <= plan.longest else plan.after
            for name, plan in self._plans.items()
        }

    def _plan(self, name: str, question: Question) -> _Plan:
        """An input is short if reading it again takes fewer tokens than what then precedes it."""
        after, may_list = self._variants_after(name, question)
        before = leading_variants_of(question, self._wording, may_list)
        may_abridge = self._wording.abridged and not after[-1].is_listed
        if may_abridge and self._branch(after[-1]).size >= _FEWEST_ABRIDGED:
            after = [variant._replace(is_abridged=True) for variant in after]
            before = [variant._replace(is_abridged=True) for variant in before]
        leading = [variant for variant in before if variant.head]
        if not (self._wording.question_first and leading):
            return _Plan(after)
        self._openings |= {it.head: self._opening(it.head) for it in leading}
        added = [len(self._openings[it.head]) - len(self.prefix()) for it in leading]
        repeated = [len(self._encoder.vocabulary.encode(it.text.encode())) for it in leading]
        moved = statistics.fmean(added) - statistics.fmean(repeated)
        depth = max(self._branch(variant).depth for variant in before)
        room = (self._encoder.context_length or math.inf) - len(self._empty) - max(added) - depth
        longest = int(min(moved, room))
        return _Plan(after, before, longest) if longest >= _FEWEST_MOVED else _Plan(after)

    def _variants_after(self, name: str, question: Question) -> tuple[Variants, bool]:
        """And whether options may be listed, which they may not if they'd crowd out the input."""
        size = self._encoder.context_length
        for may_list in (True, False):
            variants = variants_of(question, self._wording, may_list)
            is_last = not may_list or question.kind != "choice"
            try:
                depth = max(self._branch(variant).depth for variant in variants)
                self._encoder.check_fits("it", depth)
            except ContextLengthError as error:
                if is_last:
                    raise ContextLengthError(
                        f"the question {name!r} is too long: {error}"
                    ) from None
                continue
            if is_last or not size or depth <= size // 2:
                break
        return variants, may_list

    def _layout(self, name: str) -> dict[str, str]:
        """Only what bears on this question, so that its calibration fits wherever it can."""
        plan, question = self._plans[name], self._questions[name]
        is_described = question.kind == "choice" and any(question.options.values())
        is_abridged = plan.after[-1].is_abridged or (self._wording.abridged and is_described)
        return layout_entry(question_first=bool(plan.before), abridged=is_abridged)

    def _branch(self, variant: PromptVariant) -> Branch:
        return self._cache.branch(self._frame, variant)

    def _opening(self, head: str) -> list[int]:
        empty, word = self._tokens_around("", head), self._tokens_around("A", head)
        return word[: max(0, shared_length(empty, word) - 1)]

    def _text_around(self, text: str, head: str) -> str:
        shown = self._encoder.with_pictures(fill(self._wording.input, input=text))
        return self._frame.before + self._encoder.control.guarded(head) + shown

    def _tokens_around(self, text: str, head: str = "") -> list[int]:
        # How a line break is tokenised can depend on whether a word follows it, and one will.
        whole = self._text_around(text, head)
        *tokens, last = self._encoder.encode_rendered(whole + "Q")
        is_apart = tokens and self._encoder.vocabulary.spellings[last] == b"Q"
        return tokens if is_apart else self._encoder.encode_rendered(whole or "\n")

    def _score(
        self,
        context: list[int],
        asked: Mapping[str, Variants],
        progress: Progress,
        extractor: FeatureExtractor | None = None,
        prunes: bool = True,
    ) -> Policy[tuple[dict[str, dict[PromptVariant, Scores]], HiddenResult, Usage]]:
        """The input is read after each head in turn, and once for all variants that have none."""
        ctx = RequestContext.begin(self._encoder, Prompt(context), Options(), progress)
        readings: dict[str, dict[PromptVariant, Reading]] = {name: {} for name in asked}

        def stakes(name: str) -> Stakes:
            listed = {it: each.scores() for it, each in readings[name].items() if it.is_listed}
            return stakes_of(asked[name], listed, self._priors)

        by_head: dict[str, list[Reading]] = defaultdict(list)
        for name, variants in asked.items():
            for variant in variants:
                branch = self._branches[variant]
                own = functools.partial(stakes, name) if prunes and branch.is_large else None
                readings[name][variant] = Reading(ctx, branch, own)
                by_head[variant.head].append(readings[name][variant])

        hidden: HiddenResult = {}
        length = cached = passes = 0
        # What is pruned comes last, as it needs the scores of its lists.
        has_rounds = {head: any(it.branch.is_large for it in by_head[head]) for head in by_head}
        for head in sorted(by_head, key=has_rounds.__getitem__):
            tokens = self._openings[head] + context[len(self.prefix()) :] if head else context
            progress.forward_passes = 0  # So the scheduler tells what it has cached of this prompt.
            states, count = yield from score(tokens, by_head[head], None if head else extractor)
            hidden, length = hidden | states, length + count
            cached, passes = cached + progress.cached_tokens, passes + progress.forward_passes
        progress.cached_tokens, progress.forward_passes = cached, passes
        if extractor and "" not in by_head:
            hidden = yield from extractor.extract(context)
            length += len(context) + sum(map(len, extractor.suffixes))
        scores = {name: {v: it.scores() for v, it in own.items()} for name, own in readings.items()}
        return scores, hidden, Usage(length, cached, 0, progress.forward_passes, 1)


def question_digest(question: Question) -> str:
    options = [[label_of(value), about] for value, about in question.options.items()]
    ordered = options if question.kind == "score" else sorted(options)
    examples = [[given, str(plain(value))] for given, value in question.examples]
    return digest([question.kind, question.text, ordered, examples])


def _prior_key(context: tuple[int, ...], frame: Frame, variant: PromptVariant) -> object:
    return context, frame.after, frame.begun, variant
