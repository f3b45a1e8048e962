"""Pooled hidden states, against one plain pass over each row."""

import functools
import random

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import tiny

import outlines_mlx
from outlines_mlx.engine.network import Network
from outlines_mlx.engine.protocol import Feature, ForwardRequest, LogitsQuery
from outlines_mlx.engine.scheduler import Scheduler
from outlines_mlx.policies.features import FeatureExtractor

PREFIX, SUFFIX = [5, 9, 13, 40, 41, 42, 43, 44, 45], (7, 8, 21)
SUFFIXES = [SUFFIX, (7, 8), (7, 30, 31, 32), (7, 8, 22)]
TEXTS = [[*PREFIX, *range(50 + n, 50 + n + length)] for n, length in enumerate([1, 7, 3, 19, 7])]


def outputs_of_layers(network, tokens, monkeypatch):
    """[layers, tokens, D], from the network as mlx-lm runs it."""
    outputs = []
    with monkeypatch.context() as patch:
        for kind in {type(layer) for layer in network.layers}:

            def recording(self, *args, call=kind.__call__, **kwargs):
                outputs.append(call(self, *args, **kwargs))
                return outputs[-1]

            patch.setattr(kind, "__call__", recording)
        network(mx.array([tokens]))
    return np.array(mx.concatenate(outputs).astype(mx.float32))


def features_of(layers, suffixes=(SUFFIX,)):
    features = [Feature(n, "last", suffix) for n in layers for suffix in suffixes]
    return features + [Feature(n, pooling) for n in layers for pooling in ("mean", "max")]


def assert_like_a_plain_pass(model, text, got, features, monkeypatch):
    assert got.keys() == set(features)
    start = len(PREFIX) if text[: len(PREFIX)] == PREFIX else 0
    for suffix in {feature.suffix for feature in features}:
        hidden = outputs_of_layers(model.model, [*text, *suffix], monkeypatch)
        own = hidden[:, start : len(text)]
        scaled = own / np.sqrt((own**2).mean(axis=-1, keepdims=True))
        want = {"last": hidden[:, -1], "mean": own.mean(axis=1), "max": scaled.max(axis=1)}
        for feature in (each for each in features if each.suffix == suffix):
            vector = want[feature.pooling][feature.layer - 1]
            assert got[feature] == pytest.approx(vector / np.linalg.norm(vector), abs=2e-4)


def assert_pools_like_a_plain_pass(model, texts, monkeypatch, layers=(1, 2), suffixes=(SUFFIX,)):
    features = features_of(layers, suffixes)
    for text, got in zip(texts, tiny.hidden_states(model, texts, features, PREFIX), strict=True):
        assert_like_a_plain_pass(model, text, got, features, monkeypatch)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_every_kind_of_network_also_when_it_stops_early(architecture, monkeypatch):
    model = tiny.model(architecture)
    assert_pools_like_a_plain_pass(model, TEXTS, monkeypatch)
    assert_pools_like_a_plain_pass(model, TEXTS[:3], monkeypatch, layers=[1], suffixes=SUFFIXES)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
def test_long_rows_in_several_passes_and_a_row_with_another_beginning(architecture, monkeypatch):
    model = tiny.set_limits(tiny.model(architecture), tokens=4, positions=16)
    assert_pools_like_a_plain_pass(model, [*TEXTS, [5, 9, 77, 78, 79]], monkeypatch)


def test_texts_without_a_shared_prefix_share_a_pass(model, passes):
    tiny.hidden_states(model, [[7, 8], [9, 10]], [Feature(1, "mean")])
    assert passes == [(2, 2, 0)]


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
def test_the_prefix_is_fed_once_and_stays_out_of_the_prefix_cache(architecture, passes):
    model, features = tiny.set_limits(tiny.model(architecture), pass_cost=4), features_of([1])
    model.max_batch_size = 4
    texts = [[*PREFIX, 100 + n, 6, 7] for n in range(13)]
    passes.clear()
    tiny.hidden_states(model, texts[:12], features, PREFIX)
    tiny.hidden_states(model, texts[12:], features, PREFIX)
    assert sum(it.rows * it.width for it in passes) == len(PREFIX) + 13 * (3 + len(SUFFIX))
    assert model.prefix_cache.nbytes == 0
    assert model.complete(texts[0], max_tokens=1).usage.cached_tokens == 0
    model.prefix_cache.clear()  # As after the weights have changed.
    passes.clear()
    tiny.hidden_states(model, texts[:1], features, PREFIX)
    assert sum(it.width for it in passes) == len(texts[0]) + len(SUFFIX)


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
@pytest.mark.parametrize("seed", range(3))
def test_rows_of_any_depth_side_by_side_leave_each_other_alone(architecture, seed, monkeypatch):
    rng, model = random.Random(seed), tiny.model(architecture)
    tiny.set_limits(model, pass_cost=rng.choice([2, 30]), padding=30 * (seed % 2), tokens=16)
    model.max_batch_size = rng.choice([3, 8])
    scheduler, jobs = Scheduler(model._engine), []
    scheduler.is_batch = seed == 2

    def read_then_score(text, features, _):
        hidden = yield from FeatureExtractor(features, PREFIX).extract(text)
        (result,) = yield ForwardRequest(text, [LogitsQuery(len(text), tokens=[9])])
        return hidden, result.logprob(9)

    while len(jobs) < 12 or len(scheduler):
        for _ in range(rng.choice([0, 1, 4]) if len(jobs) < 12 else 0):
            text = PREFIX + [rng.randrange(20, 23) for _ in range(rng.randint(1, 30))]
            features = features_of([rng.choice([1, 2])], SUFFIXES[: rng.choice([0, 1, 4])])
            job = scheduler.add(functools.partial(read_then_score, text, features))
            jobs.append((text, features, job))
        if jobs and rng.random() < 0.03:
            scheduler.cancel(rng.choice(jobs)[2])
        scheduler.step()
    assert not any(job.error for *_, job in jobs) and sum(bool(it[2].result) for it in jobs) > 6
    for text, features, job in (each for each in jobs if each[2].result):
        hidden, logprob = job.result
        assert_like_a_plain_pass(model, text, hidden, features, monkeypatch)
        assert logprob == pytest.approx(tiny.reference_logprobs(model, text)[-1, 9], abs=2e-3)


@pytest.mark.fails_passes
def test_a_pass_that_runs_out_of_memory_half_way_through_a_text_is_repeated(monkeypatch):
    model, forward, count = (
        tiny.set_limits(tiny.model(), tokens=8),
        Network.forward,
        iter(range(99)),
    )

    def failing_once(*arguments):
        if next(count) == 2:
            raise RuntimeError("[metal::malloc] Resource limit (499000) exceeded.")
        return forward(*arguments)

    monkeypatch.setattr(Network, "forward", failing_once)
    assert_pools_like_a_plain_pass(model, [TEXTS[3], TEXTS[1]], monkeypatch)
    assert next(count) > 4


def test_a_row_whose_states_are_not_finite_fails_alone():
    model = tiny.model()
    model.model.model.embed_tokens.weight[77] = mx.nan
    good, bad = tiny.hidden_states(model, [[5, 6], [5, 77]], features_of([1]))
    assert isinstance(bad, outlines_mlx.NumericalError) and len(good) == 3


def test_quantised_weights(monkeypatch):
    network = tiny.network(hidden_size=64, head_dim=16)
    nn.quantize(network, group_size=32, bits=4)
    model = outlines_mlx.from_mlxlm(network, tiny.byte_tokenizer())
    assert_pools_like_a_plain_pass(model, TEXTS, monkeypatch)


def test_no_layer_runs_after_the_last_that_is_read(monkeypatch):
    model = tiny.model(num_hidden_layers=4)
    kind, called = type(model.model.layers[0]), []
    call = kind.__call__
    monkeypatch.setattr(
        kind, "__call__", lambda it, *a, **k: called.append(it) or call(it, *a, **k)
    )
    tiny.hidden_states(model, TEXTS, [Feature(2, "mean")], PREFIX)
    assert {id(each) for each in called} == {id(each) for each in model.model.layers[:2]}
