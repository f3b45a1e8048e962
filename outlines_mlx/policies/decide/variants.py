"""The ways in which a question is put, and how their scores add up to its answer.

A model favours some labels, and some places in a list, whatever the input. So options are listed in
an order of our own and in its reverse, and are also left for the model to name unprompted. From
each of these prompt variants, what the model says about an empty input is taken out. The
measurements behind this are in `docs/performance.md`.
"""

import math
import re
import string
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...questions import Question, Wording, label_of
from ...results import Answer
from ...results.logspace import softmax

# More options than this are listed in one order only, and have fewer spellings.
FEW_OPTIONS = 26
_MAX_LISTED = 255
_MAX_NAME_LENGTH = 64  # characters
_MAX_UNLISTED_LENGTH = 120  # characters of a name with its description
# A prior is mixed with this much of an even spread. A large model is sure of what an empty input
# is about ("other"), and that must not outweigh what it says of a real one.
_SMOOTHING = 0.1
# It has less where only the starts of labels are scored, which measures better.
_SMOOTHING_OF_STARTS = 0.01
# Beside a list, an input makes the rest of a name at most this much likelier, in nats, than an
# empty one does. Without a limit any name could still win, since its prior may be tiny.
_MAX_GAIN_OF_REST = 2.0
_MAX_REPEATED_LENGTH = 120  # characters of a question that is asked again after the input
_LOG_ZERO = -1e4


class PromptVariant(NamedTuple):
    """The words after the input and any before it, and what the model would answer for each option.

    If abridged, a listed label is scored until it differs from all others, since the list dictates
    the rest. An unlisted one is scored as far as it can matter.
    """

    text: str
    labels: tuple[str, ...]
    is_listed: bool = True
    head: str = ""
    is_abridged: bool = False


class Scores(NamedTuple):
    """The log-probabilities of a variant's labels, and what they were after the first round."""

    whole: Sequence[float]
    starts: Sequence[float]


class Stakes(NamedTuple):
    """The options' probabilities are the softmax of `offsets + weight * logprobs`."""

    offsets: np.ndarray
    weight: float
    # The most that the rest of each label may add to the log-probability of its start.
    rests: np.ndarray


ScoresOf = Mapping[PromptVariant, Scores]


class _Asking(NamedTuple):
    """A variant before it is laid out. `again` is what of `asked` may be said twice."""

    asked: str
    again: str
    examples: list[tuple[str, str]]
    labels: tuple[str, ...]
    is_listed: bool = True


def variants_of(question: Question, wording: Wording, may_list: bool = True) -> list[PromptVariant]:
    """With the input first. Tags have a variant for each tag; any others are averaged."""
    variants = []
    for each in _askings(question, wording, may_list):
        shown = _examples(each.examples, wording)
        text = (wording.examples.format(examples=shown) if shown else "") + each.asked
        variants.append(PromptVariant(text, each.labels, each.is_listed))
    return variants


def leading_variants_of(
    question: Question, wording: Wording, may_list: bool
) -> list[PromptVariant]:
    """With the question first. Each reads the input anew, so two of a choice's three must do."""
    askings, variants = _askings(question, wording, may_list), []
    if question.kind == "choice":
        del askings[1:-1]
    for each in askings:
        shown = _examples(each.examples, wording)
        head = f"{each.asked}\n\n{shown}" if shown or each.asked != each.again else ""
        variants.append(PromptVariant(each.again, each.labels, each.is_listed, head))
    return variants


def answer_to(
    question: Question, variants: Sequence[PromptVariant], scores: ScoresOf, priors: ScoresOf
) -> Answer:
    listed = [variant for variant in variants if variant.is_listed] or variants
    coverage = min(1.0, float(np.mean([np.exp(scores[it].whole).sum() for it in listed])))
    # An empty input is rightly at the lowest level, and rightly a no. Only more is a bias.
    floor = {"choice": None, "score": 0}.get(question.kind, 1)
    corrected = [_corrected(variant, scores, priors, floor) for variant in variants]
    if question.kind == "tags":
        shares = [softmax(each.tolist())[0] for each in corrected]
    else:
        mean = np.mean(corrected[: len(listed)], axis=0)
        if len(listed) < len(variants):
            mean = (mean + corrected[-1]) / 2
        shares = softmax(mean.tolist())
    return Answer(question.kind, dict(zip(question.options, shares, strict=True)), coverage)


def stakes_of(variants: Sequence[PromptVariant], scores: ScoresOf, priors: ScoresOf) -> Stakes:
    """What `answer_to` will make of a choice's unlisted variant, given the `scores` of the rest."""
    *listed, unlisted = variants
    zeros, prior = np.zeros(len(unlisted.labels)), priors.get(unlisted)
    offsets = zeros - _bias(unlisted, prior, None)
    if not listed:
        return Stakes(offsets, 1, zeros)
    offsets += np.mean([_corrected(variant, scores, priors, None) for variant in listed], axis=0)
    rests = zeros if prior is None else _finite(prior.whole) - _finite(prior.starts)
    return Stakes(offsets / 2, 1 / 2, rests + _MAX_GAIN_OF_REST)


def fill(template: str, **values: str) -> str:
    """A value that starts or ends a line takes the place of the space next to it."""
    for name, value in values.items():
        field = f"{{{name}}}"
        template = template.replace(f" {field}", field) if value[:1] == "\n" else template
        template = template.replace(f"{field} ", field) if value[-1:] == "\n" else template
    return template.format(**values)


def _corrected(
    variant: PromptVariant, scores: ScoresOf, priors: ScoresOf, floor: int | None
) -> np.ndarray:
    return _normalised(scores[variant].whole) - _bias(variant, priors.get(variant), floor)


def _finite(logprobs: Sequence[float]) -> np.ndarray:
    return np.maximum(logprobs, _LOG_ZERO)


def _normalised(logprobs: Sequence[float]) -> np.ndarray:
    softmax(logprobs)  # Raises if no option has any probability.
    finite = _finite(logprobs)
    return finite - np.logaddexp.reduce(finite)


def _bias(variant: PromptVariant, prior: Scores | None, floor: int | None) -> np.ndarray | float:
    if prior is None or max(prior.whole) == -math.inf:
        return 0.0
    bias = _normalised(prior.whole)
    if not variant.is_listed:  # Names differ in how likely they are by more than smoothing allows.
        return np.where(np.isfinite(prior.whole), bias, 0.0)
    smoothing = _SMOOTHING_OF_STARTS if variant.is_abridged else _SMOOTHING
    bias = np.log((1 - smoothing) * np.exp(bias) + smoothing / len(bias))
    return bias if floor is None else np.maximum(bias, bias[floor])


def _askings(question: Question, wording: Wording, may_list: bool) -> list[_Asking]:
    yes_no, text, gist = (wording.yes, wording.no), question.text, _gist(question)
    if question.kind == "predicate":
        described = dict(zip(yes_no, question.options.values(), strict=True))
        lines = "".join(f"\n- {word}: {about}" for word, about in described.items() if about)
        examples = [
            (given, wording.yes if value else wording.no) for given, value in question.examples
        ]
        asked = fill(wording.predicate, question=f"{text}{lines}\n" if lines else text)
        return [_Asking(asked, fill(wording.predicate, question=gist).lstrip(), examples, yes_no)]
    if question.kind == "tags":
        return [_for_tag(question, tag, wording) for tag in question.options]
    if question.kind == "score":
        return [_listed(question, list(question.options), wording.score, wording)]

    count = len(question.options)
    order = sorted(question.options, key=lambda it: (label_of(it).casefold(), repr(it)))
    orders = []
    if may_list and count <= _MAX_LISTED:
        orders = [order, order[::-1]] if count <= FEW_OPTIONS else [order]
    askings = [_listed(question, each, wording.choice, wording) for each in orders]
    # A description that no list shows can count only by being scored.
    labels = {
        it: _entry(label_of(it), "" if askings and wording.abridged else about)
        for it, about in question.options.items()
    }
    if not askings or (_has_names(question) and all(map(_is_scorable_unlisted, labels.values()))):
        examples = [(given, labels[value]) for given, value in question.examples]
        asked, again = (fill(wording.open, question=it) for it in (text, gist))
        askings.append(_Asking(asked, again, examples, tuple(labels.values()), is_listed=False))
    return askings


def _gist(question: Question) -> str:
    """What is repeated of a question: all of a short one, or else its one sentence that asks.

    Of several that ask, any may be a mere part of the whole.
    """
    sentences = re.split(r"(?<=[.?!])\s+|\n", question.text)
    asking = [each.strip() for each in sentences if each.rstrip().endswith("?")]
    gists = [question.text, *asking] if len(asking) == 1 else [question.text]
    return next((each for each in gists if len(each) <= _MAX_REPEATED_LENGTH), "")


def _listed(question: Question, order: list[Any], template: str, wording: Wording) -> _Asking:
    names = [label_of(value) for value in order]
    entries = [_entry(name, question.options[it]) for name, it in zip(names, order, strict=True)]
    if not _has_names(question):
        is_lettered = question.kind == "choice" and len(order) <= len(string.ascii_uppercase)
        names = [
            string.ascii_uppercase[i] if is_lettered else str(i + 1) for i in range(len(order))
        ]
        options = "".join(f"\n{name}. {entry}" for name, entry in zip(names, entries, strict=True))
    elif entries != names or any("," in name for name in names):
        options = "".join(f"\n- {entry}" for entry in entries)
    else:
        options = ", ".join(entries) + "."
    labels = dict(zip(order, names, strict=True))
    examples = [(given, labels[value]) for given, value in question.examples]
    asked = fill(template, question=question.text, options=options)
    again = fill(wording.open, question=_gist(question))
    return _Asking(asked, again, examples, tuple(labels[value] for value in question.options))


def _has_names(question: Question) -> bool:
    """Whether the model can answer with an option itself, which measures better than its letter."""
    names = [label_of(value) for value in question.options]
    are_short = all(len(name) <= _MAX_NAME_LENGTH and "\n" not in name for name in names)
    return are_short and len(set(names)) == len(names)


def _is_scorable_unlisted(label: str) -> bool:
    """Unprompted, a model can say "billing" or "billing: refunds", but not "b", nor a paragraph."""
    has_a_word = re.search(r"[^\W\d]{3}|[^\0-\x7f]", label)
    return bool(has_a_word) and len(label) <= _MAX_UNLISTED_LENGTH


def _for_tag(question: Question, tag: Any, wording: Wording) -> _Asking:
    yes_no, name, about = (wording.yes, wording.no), label_of(tag), question.options[tag]
    examples = [
        (given, wording.yes if tag in tags else wording.no) for given, tags in question.examples
    ]
    text = f"{question.text}\n{_entry(name, about)}" if about else question.text
    asked, again = (fill(wording.tag, question=it, tag=name) for it in (text, _gist(question)))
    return _Asking(asked, again.lstrip(), examples, yes_no)


def _entry(name: str, description: str) -> str:
    return f"{name}: {description}" if description else name


def _examples(pairs: list[tuple[str, str]], wording: Wording) -> str:
    return "".join(fill(wording.example, input=given, answer=label) for given, label in pairs)
