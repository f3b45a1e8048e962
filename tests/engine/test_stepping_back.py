"""Guesses are taken back without a pass, on recurrent networks and past a sliding window too."""

import functools
import random

import pytest
import tiny
from outlines.types import Regex
from pytest import approx

from outlines_mlx.engine.protocol import ForwardRequest, LogitsQuery
from outlines_mlx.engine.scheduler import Scheduler

PROMPT = list(range(30, 90))
ROUNDS, GUESSES = 12, 4


def guessing(seed, at_once, _):
    """Each round guesses, as a draft or token by token, keeps some guesses and adds a token."""
    rng, tokens = random.Random(seed), [20 + seed, *PROMPT]
    yield ForwardRequest(tokens, [LogitsQuery(len(tokens))])
    for _ in range(ROUNDS):
        tokens = [*tokens, rng.randrange(20, 200)]
        guesses = [rng.randrange(200, 420) for _ in range(GUESSES)]
        for count in [GUESSES] if at_once else range(GUESSES + 1):
            fed = tokens + guesses[:count]
            (result,) = yield ForwardRequest(fed, [LogitsQuery(len(fed), (), [9])], tentative=count)
        tokens += guesses[: rng.randint(0, GUESSES)]
    return fed, result.logprob(9)


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "mamba2", "gemma3_text"])
@pytest.mark.parametrize(("rows", "at_once"), [(1, False), (3, True)])
def test_guesses_that_are_taken_back_cost_no_pass_and_leave_no_trace(name, rows, at_once, passes):
    model = tiny.set_limits(tiny.model(name), pass_cost=400)
    model.prefix_cache.max_bytes = 0
    scheduler = Scheduler(model._engine)
    jobs = [scheduler.add(functools.partial(guessing, row, at_once)) for row in range(rows)]
    passes.clear()
    while len(scheduler):
        scheduler.step()
    assert [each.width for each in passes[1:]] == (
        [1 + GUESSES] if at_once else [1] * (1 + GUESSES)
    ) * ROUNDS
    for tokens, logprob in (job.result for job in jobs):
        assert logprob == approx(tiny.reference_logprobs(model, tokens)[-1, 9], abs=2e-4)


def test_a_network_that_tells_its_layers_by_their_class_steps_back():
    shape = tiny.ARCHITECTURES["qwen3_5"] | {"linear_conv_kernel_dim": 4}
    shape |= {"linear_allow_neg_eigval": True, "attention_bias": False}
    kinds = ["linear_attention", "full_attention"]
    assert tiny.model("olmo_hybrid", layer_types=kinds, **shape).fast_paths.rewinding


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3_text"])
def test_a_copy_from_the_prompt_is_drafted_and_equals_an_uncached_pass(name, passes):
    model = tiny.set_limits(tiny.model(name), pass_cost=400)
    prompt = model.mlx_tokenizer.encode("Copy this: zqzzqzqqqzqzzzqqzqzqqzzqzzzzqqqq.")
    passes.clear()
    result = model.complete(prompt, Regex("[zq]{24}"), temperature=1.0, seed=0)
    table = tiny.reference_logprobs(model, prompt + [token.id for token in result.tokens])
    want = [row[t.id] for row, t in zip(table[len(prompt) - 1 :], result.tokens, strict=False)]
    assert [token.logprob for token in result.tokens] == approx(want, abs=2e-3)
    later = passes[len(passes) - result.usage.forward_passes // 2 :]
    assert any(each.wanted > 1 for each in passes) and max(each.width for each in later) < 24
