"""Results whose true error rates are known."""

import numpy as np

from outlines_mlx import Answer

OPTIONS = ["a", "b", "c"]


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
