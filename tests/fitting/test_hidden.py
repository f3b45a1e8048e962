"""Pooled hidden states, against one plain pass over each row."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import tiny

import outlines_mlx
from outlines_mlx.engine.hidden import HiddenReader, Tap

START, ENDING = [5, 9, 13, 40], (7, 8, 21)
TEXTS = [[*START, *range(50 + n, 50 + n + length)] for n, length in enumerate([1, 7, 3, 19, 7])]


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


def assert_pools_like_a_plain_pass(model, texts, monkeypatch, layers=(1, 2)):
    taps = [Tap(n, "last", ENDING) for n in layers]
    taps += [Tap(n, pooling) for n in layers for pooling in ("mean", "max")]
    got = {i: states for i, states, _ in HiddenReader(model._engine, START, taps).read(texts)}
    assert sorted(got) == list(range(len(texts)))
    for index, text in enumerate(texts):
        hidden = outputs_of_layers(model.model, [*text, *ENDING], monkeypatch)
        own = hidden[:, len(START) * (text[: len(START)] == START) : len(text)]
        scaled = own / np.sqrt((own**2).mean(axis=-1, keepdims=True))
        want = {"last": hidden[:, -1], "mean": own.mean(axis=1), "max": scaled.max(axis=1)}
        for tap in taps:
            vector = want[tap.pooling][tap.layer - 1]
            assert got[index][tap] == pytest.approx(vector / np.linalg.norm(vector), abs=2e-4)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_every_kind_of_network_also_when_it_stops_early(architecture, monkeypatch):
    model = tiny.model(architecture)
    assert_pools_like_a_plain_pass(model, TEXTS, monkeypatch)
    assert_pools_like_a_plain_pass(model, TEXTS[:3], monkeypatch, layers=[1])


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "qwen3_5"])
def test_long_rows_in_several_passes_and_a_row_with_another_beginning(architecture, monkeypatch):
    model = tiny.set_limits(tiny.model(architecture), tokens=4, positions=16)
    assert_pools_like_a_plain_pass(model, [*TEXTS, [5, 9, 77, 78, 79]], monkeypatch)


def test_texts_without_a_shared_beginning_share_a_pass(model):
    reader = HiddenReader(model._engine, [], [tap := Tap(1, "mean")])
    assert list(reader._batches([[7, 8], [9, 10]])) == [[0, 1]]
    for index, states, _ in reader.read(TEXTS):
        ((_, alone, _),) = reader.read([TEXTS[index]])
        assert states[tap] == pytest.approx(alone[tap], abs=2e-4)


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
    list(HiddenReader(model._engine, START, [Tap(2, "mean")]).read(TEXTS))
    assert {id(each) for each in called} == {id(each) for each in model.model.layers[:2]}
