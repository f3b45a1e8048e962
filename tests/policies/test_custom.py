"""Users' own policies, held to a plain pass over every continuation."""

import itertools

import numpy as np
import pytest
import tiny
from pytest import approx

from outlines_mlx import ContextLengthError, Probe, PromptError

PROMPT = [31, 32, 33, 34]


@pytest.mark.parametrize("architecture", ["llama", "lfm2", "gpt2", "mamba"])
def test_probes_read_what_enumeration_gives(architecture):
    model = tiny.model(architecture)

    def every_path(prompt):
        found = {}
        for stem in ([], [70, 71], [70]):
            for depth in (0, 2, 1):
                paths = [(*stem, *p) for p in itertools.product([50, 60], repeat=depth)]
                replies = yield [Probe(path, tokens=[7, 8], top=2) for path in paths]
                found |= zip(paths, replies, strict=True)
        assert (yield []) == []
        return found

    for path, reply in model.run(every_path, PROMPT).items():
        expected = tiny.reference_logprobs(model, [*PROMPT, *path])[-1]
        assert list(reply) == list(dict.fromkeys([*np.argsort(-expected)[:2], 7, 8]))
        assert list(reply.values()) == approx(expected[list(reply)], abs=2e-3)


def greedy(prompt):
    path = []
    for _ in range(6):
        (reply,) = yield [Probe(path, top=1)]
        path += reply
    return path


def test_a_batch_of_policies_gives_what_generation_does_and_a_bad_row_fails_alone(model):
    good, bad = model.run_batch(greedy, ["hello", ""], return_errors=True)
    assert good == [token.id for token in model.complete("hello", max_tokens=6).tokens]
    assert isinstance(bad, PromptError)


@pytest.mark.parametrize(
    ("asked", "error", "message"),
    [
        (Probe(top=1), TypeError, "list of Probes"),
        ([Probe([10**6])], PromptError, "not a token id"),
        ([Probe(tokens=["a"])], PromptError, "not a token id"),
        ([Probe(top=-1)], ValueError, "top must be"),
        ([Probe([5] * 3000)], ContextLengthError, "longest probe"),
    ],
)
def test_a_bad_probe_is_named(model, asked, error, message):
    def policy(prompt):
        yield asked

    with pytest.raises(error, match=message):
        model.run(policy, PROMPT)


def test_a_plain_function_is_no_policy(model):
    with pytest.raises(TypeError, match="generator function"):
        model.run(len, PROMPT)
