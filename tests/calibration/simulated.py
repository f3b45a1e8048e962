"""Results whose true error rates are known."""

import json
import re

import numpy as np
from scipy import stats

from outlines_mlx import Answer, Completion, Decision, Token, Usage

OPTIONS = ["a", "b", "c"]
USAGE = Usage(1, 0, 1, 1, 1)


def softmax(logits):
    shares = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return shares / shares.sum(axis=-1, keepdims=True)


def draw(rng, count, spread=3.0, sharpened=2.5, biases=(2, 0, -1)):
    """The true probabilities, an overconfident and biased model's, and the truths' indices."""
    logits = rng.normal(0, spread, (count, len(OPTIONS)))
    true = softmax(logits)
    truths = (rng.random((count, 1)) > true.cumsum(axis=1)).sum(axis=1)
    return true, softmax(sharpened * logits + biases), truths


def answers(shares, options=OPTIONS, kind="choice"):
    return [Answer(kind, dict(zip(options, row, strict=True)), 1.0) for row in shares.tolist()]


def labelled(count, seed=0, **settings):
    _, shares, truths = draw(np.random.default_rng(seed), count, **settings)
    return answers(shares), [OPTIONS[index] for index in truths]


def says_a(confidences):
    """Answers that all give `a`. A wrong one's truth is `b`."""
    return answers(np.c_[confidences, 1 - np.asarray(confidences)], "ab")


def mostly_right(rng, count, error):
    """Answers that give either label, and whose confidence says nothing of their being wrong."""
    sure, said = rng.uniform(0.7, 1, count), rng.integers(2, size=count)
    of_a = np.where(said, 1 - sure, sure)
    return says_a(of_a), ["ab"[each] for each in said ^ (rng.random(count) < error)]


def decision(**named):
    return Decision(named, USAGE)


def completion(data, confidence=0.99, **ending):
    """JSON in which each string or number is one token of that probability."""
    text, tokens = ending.pop("text", None) or json.dumps(data), []
    for piece in re.finditer(r'"[^"]*": |"[^"]*"|\d+|.', text):
        is_value = re.fullmatch(r'"[^"]*"|\d+', piece[0])
        log = np.log(confidence) if is_value else 0.0
        token = Token(0, piece[0].encode(), piece[0], piece.start(), log, log, 1.0, 1, False, ())
        tokens.append(token)
    ending = {"finish_reason": "stop"} | ending
    return Completion(text, tuple(tokens), None, usage=USAGE, _is_json=True, **ending)


def is_within_chance(broken, trials, allowed):
    return stats.binomtest(int(broken), trials, allowed, alternative="greater").pvalue > 0.01
