"""A prefix that rows share is fed once and held once, and changes no number."""

import functools

import mlx.core as mx
import numpy as np
import pytest
import tiny
from pytest import approx

from outlines_mlx.engine.network import Network
from outlines_mlx.engine.protocol import ForwardRequest, LogitsQuery
from outlines_mlx.engine.scheduler import Scheduler

# As in real networks, the keys and values of a token outweigh what one layer computes for it.
DEEP = {"num_hidden_layers": 12, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}


def tokens(count, seed):
    return np.random.default_rng(seed).integers(20, 420, count).tolist()


@pytest.fixture
def apart(monkeypatch):
    """The rows of each pass, with the length of the prefix that they attend to apart."""
    seen, forward = [], Network.forward

    def recording(self, layout, cache, *rest):
        seen.append((len(layout.rows), cache.prefix.length if cache.prefix else 0))
        return forward(self, layout, cache, *rest)

    monkeypatch.setattr(Network, "forward", recording)
    return seen


@pytest.mark.parametrize("name", ["llama", "lfm2"])
def test_many_rows_after_a_long_prefix_peak_at_a_few_copies_of_it(name):
    kinds = ["conv", *["full_attention"] * 11]
    model = tiny.model(name, **DEEP, **({"layer_types": kinds} if name == "lfm2" else {}))
    prompts = [tokens(1000, 0) + tokens(2 + row % 5, row + 1) for row in range(64)]
    mx.synchronize()
    idle = mx.get_active_memory()
    mx.reset_peak_memory()
    model.complete_batch(prompts, max_tokens=3)
    assert mx.get_peak_memory() - idle < 8 * 1000 * model._engine.profile.slot_bytes


def test_a_prefix_counts_once_towards_the_memory_budget(apart):
    model = tiny.model()
    model.batch_bytes = model._engine.row_bytes(900)
    prompts = [tokens(500, 0) + tokens(3, row + 1) for row in range(6)]
    apart.clear()
    results = model.complete_batch(prompts, max_tokens=3)
    assert apart[-1] == (6, 500)
    assert results[-1].logprob == approx(
        model.complete(prompts[-1], max_tokens=3).logprob, abs=2e-3
    )


@pytest.mark.parametrize(("rows", "length"), [(4, 400), (30, 12)])
def test_a_few_rows_or_a_short_prefix_get_copies(apart, rows, length):
    model = tiny.model(**DEEP)
    apart.clear()
    model.batch([tokens(length, 0) + tokens(3, row + 1) for row in range(rows)], max_tokens=3)
    assert apart[-1] == (rows, 0)


def test_rows_after_different_prefixes_decode_in_one_pass_if_that_is_faster(apart):
    model = tiny.set_limits(tiny.model(), apart_cost_in_slots=0, pass_cost=16)
    prompts = [tokens(60, row % 2) + tokens(9, row + 2) for row in range(24)]
    apart.clear()
    model.batch(prompts, max_tokens=4, logit_bias=dict.fromkeys(model.end_token_ids, -np.inf))
    assert (12, 60) in apart and apart[-1] == (24, 0)


def ask(prefixes, text, _):
    """The log-probability of a token on each of two branches, after each prefix and `text`."""
    logprobs = []
    for prefix in prefixes:
        context = prefix + text
        queries = [LogitsQuery(len(context) + 2, (5, last), [9]) for last in (6, 7)]
        results = yield ForwardRequest(context, queries, reserve=3)
        logprobs += [result.logprob(9) for result in results]
    return logprobs


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5"])
def test_rows_that_ask_after_several_prefixes_feed_and_hold_each_once(name, passes, apart):
    model = tiny.set_limits(tiny.model(name), apart_cost_in_slots=0, pass_cost=16)
    model.max_batch_size = 24
    prefixes = [tokens(10, 0) + tokens(200, seed) for seed in (1, 2, 3)]
    texts = [[20 + row, *tokens(5, row)] for row in range(60)]
    scheduler = Scheduler(model._engine)
    scheduler.is_batch = True
    jobs = [scheduler.add(functools.partial(ask, prefixes, text)) for text in texts]
    passes.clear(), apart.clear()
    while len(scheduler):
        scheduler.step()
    assert sum(each.rows * each.width for each in passes) <= 3 * (210 + 60 * 10)
    assert max(rows for rows, shared in apart if shared < 210) <= 8
    for row in (0, 31, 59):
        paths = [prefix + texts[row] + [5, last] for prefix in prefixes for last in (6, 7)]
        want = [tiny.reference_logprobs(model, path)[-1, 9] for path in paths]
        assert jobs[row].result == approx(want, abs=2e-3)


def test_a_single_job_leaves_each_of_its_contexts_in_the_prefix_cache(passes):
    model, prefixes = tiny.model(), [tokens(200, seed) for seed in (1, 2, 3)]
    for text in ([5, 6], [7, 8]):
        passes.clear()
        scheduler = Scheduler(model._engine)
        scheduler.add(functools.partial(ask, prefixes, text))
        while len(scheduler):
            scheduler.step()
    assert sum(each.rows * each.width for each in passes) == 3 * 5
