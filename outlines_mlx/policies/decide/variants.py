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
_LOG_ZERO = -1e4


class PromptVariant(NamedTuple):
    """One prompt after the input, and what the model would answer for each option."""

    text: str
    labels: tuple[str, ...]
    is_listed: bool = True


# Log-probabilities of a variant's labels.
Scores = Mapping[PromptVariant, Sequence[float]]


def variants_of(question: Question, wording: Wording, may_list: bool = True) -> list[PromptVariant]:
    """Tags have one variant for each tag. The variants of any other question are averaged."""
    yes_no, text = (wording.yes, wording.no), question.text
    if question.kind == "predicate":
        described = dict(zip(yes_no, question.options.values(), strict=True))
        lines = "".join(f"\n- {word}: {about}" for word, about in described.items() if about)
        examples = [
            (given, wording.yes if value else wording.no) for given, value in question.examples
        ]
        asked = fill(wording.predicate, question=f"{text}{lines}\n" if lines else text)
        return [PromptVariant(_examples(examples, wording) + asked, yes_no)]
    if question.kind == "tags":
        return [_tag_variant(question, tag, wording) for tag in question.options]
    if question.kind == "score":
        return [_listed(question, list(question.options), wording.score, wording)]

    count = len(question.options)
    order = sorted(question.options, key=lambda it: (label_of(it).casefold(), repr(it)))
    orders = []
    if may_list and count <= _MAX_LISTED:
        orders = [order, order[::-1]] if count <= FEW_OPTIONS else [order]
    variants = [_listed(question, each, wording.choice, wording) for each in orders]
    labels = {it: _entry(label_of(it), about) for it, about in question.options.items()}
    if not variants or (_has_names(question) and all(map(_is_scorable_unlisted, labels.values()))):
        examples = [(given, labels[value]) for given, value in question.examples]
        asked = _examples(examples, wording) + fill(wording.open, question=text)
        variants.append(PromptVariant(asked, tuple(labels.values()), is_listed=False))
    return variants


def answer_to(
    question: Question, variants: Sequence[PromptVariant], scores: Scores, priors: Scores
) -> Answer:
    def corrected(variant: PromptVariant) -> np.ndarray:
        # An empty input is rightly at the lowest level, and rightly a no. Only more is a bias.
        floor = {"choice": None, "score": 0}.get(question.kind, 1)
        return _normalised(scores[variant]) - _bias(priors.get(variant), variant.is_listed, floor)

    listed = [variant for variant in variants if variant.is_listed] or variants
    coverage = min(1.0, float(np.mean([np.exp(scores[variant]).sum() for variant in listed])))
    if question.kind == "tags":
        shares = [softmax(corrected(variant).tolist())[0] for variant in variants]
    else:
        mean = np.mean([corrected(variant) for variant in listed], axis=0)
        if len(listed) < len(variants):
            mean = (mean + corrected(variants[-1])) / 2
        shares = softmax(mean.tolist())
    return Answer(question.kind, dict(zip(question.options, shares, strict=True)), coverage)


def fill(template: str, **values: str) -> str:
    """A value that starts or ends a line takes the place of the space next to it."""
    for name, value in values.items():
        field = f"{{{name}}}"
        template = template.replace(f" {field}", field) if value[:1] == "\n" else template
        template = template.replace(f"{field} ", field) if value[-1:] == "\n" else template
    return template.format(**values)


def _normalised(logprobs: Sequence[float]) -> np.ndarray:
    softmax(logprobs)  # Raises if no option has any probability.
    finite = np.maximum(logprobs, _LOG_ZERO)
    return finite - np.logaddexp.reduce(finite)


def _bias(prior: Sequence[float] | None, is_listed: bool, floor: int | None) -> np.ndarray | float:
    if prior is None or max(prior) == -math.inf:
        return 0.0
    bias = _normalised(prior)
    if not is_listed:  # Names differ in how likely they are by far more than the smoothing allows.
        return np.where(np.isfinite(prior), bias, 0.0)
    bias = np.log((1 - _SMOOTHING) * np.exp(bias) + _SMOOTHING / len(bias))
    return bias if floor is None else np.maximum(bias, bias[floor])


def _listed(question: Question, order: list[Any], template: str, wording: Wording) -> PromptVariant:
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
    examples = _examples([(given, labels[value]) for given, value in question.examples], wording)
    asked = fill(template, question=question.text, options=options)
    return PromptVariant(examples + asked, tuple(labels[value] for value in question.options))


def _has_names(question: Question) -> bool:
    """Whether the model can answer with an option itself, which measures better than its letter."""
    names = [label_of(value) for value in question.options]
    are_short = all(len(name) <= _MAX_NAME_LENGTH and "\n" not in name for name in names)
    return are_short and len(set(names)) == len(names)


def _is_scorable_unlisted(label: str) -> bool:
    """Unprompted, a model can say "billing" or "billing: refunds", but not "b", nor a paragraph."""
    has_a_word = re.search(r"[^\W\d]{3}|[^\0-\x7f]", label)
    return bool(has_a_word) and len(label) <= _MAX_UNLISTED_LENGTH


def _tag_variant(question: Question, tag: Any, wording: Wording) -> PromptVariant:
    yes_no, name, about = (wording.yes, wording.no), label_of(tag), question.options[tag]
    examples = [
        (given, wording.yes if tag in tags else wording.no) for given, tags in question.examples
    ]
    text = f"{question.text}\n{_entry(name, about)}" if about else question.text
    return PromptVariant(
        _examples(examples, wording) + fill(wording.tag, question=text, tag=name), yes_no
    )


def _entry(name: str, description: str) -> str:
    return f"{name}: {description}" if description else name


def _examples(pairs: list[tuple[str, str]], wording: Wording) -> str:
    shown = "".join(fill(wording.example, input=given, answer=label) for given, label in pairs)
    return wording.examples.format(examples=shown) if shown else ""
