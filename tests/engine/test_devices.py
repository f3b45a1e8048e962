"""What only a GPU does, emulated: its limits, its rounding, and wired memory."""

import logging
import zlib

import httpx
import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import tiny
from pytest import approx

import outlines_mlx
from outlines_mlx.engine import device
from outlines_mlx.engine.selfcheck import FastPaths

GB = 10**9


def limits(monkeypatch, backend, memory, weight_bytes):
    """For 4 billion parameters in 36 layers."""
    monkeypatch.setattr(device, "backend_name", lambda: backend)
    monkeypatch.setattr(device, "memory", lambda: memory)
    monkeypatch.setattr(device, "get_total_parameters", lambda network: 4 * GB)
    return device.limits_for(nn.Sequential(*[nn.Identity()] * 36), weight_bytes, 151936, 147456)


def test_limits_follow_the_device_and_the_memory_beside_the_weights(monkeypatch):
    server = limits(monkeypatch, "cuda", 80 * GB, 8 * GB)
    laptop = limits(monkeypatch, "metal", 48 * GB, 8 * GB)
    cramped = limits(monkeypatch, "metal", 9 * GB, 8 * GB)
    assert server.pass_cost > 5 * laptop.pass_cost and server.rows > laptop.rows >= 64
    assert server.positions > laptop.positions > cramped.positions
    assert server.queries > laptop.queries > cramped.queries
    assert server.tokens == laptop.tokens == 2048


def test_memory_is_wired_while_any_call_runs(monkeypatch):
    model, limits_set = tiny.model(), []
    monkeypatch.setattr(device.WiredMemory, "_holders", 0)
    monkeypatch.setattr(
        device, "maybe_set_recommended_wired_limit", lambda: limits_set.append(9) or 1
    )
    monkeypatch.setattr(mx, "set_wired_limit", limits_set.append)
    stream = model.stream_tokens("a", max_tokens=50)
    next(stream)
    model("b", max_tokens=2)
    assert limits_set == [9]
    stream.close()
    assert limits_set == [9, 1]


def test_a_server_keeps_memory_wired_between_requests(monkeypatch):
    from outlines_mlx.server.running import Server

    model, limits_set = tiny.model(), []
    monkeypatch.setattr(device.WiredMemory, "_holders", 0)
    monkeypatch.setattr(
        device, "maybe_set_recommended_wired_limit", lambda: limits_set.append(9) or 1
    )
    monkeypatch.setattr(mx, "set_wired_limit", limits_set.append)
    with Server(model, port=0, log_level="error").in_background() as url:
        for _ in range(2):
            body = {"prompt": "a", "max_tokens": 1}
            httpx.post(f"{url}/v1/completions", json=body).raise_for_status()
        assert limits_set == [9]
    assert limits_set == [9, 1]


@pytest.fixture
def kernels_by_shape(monkeypatch):
    """Each shape of matrix product is off in its own way, by `size` of the result."""

    def emulate(size):
        for kind in (nn.Linear, nn.QuantizedLinear):

            def rounded(self, x, plain=kind.__call__):
                exact = plain(self, x)
                key = mx.random.key(zlib.crc32(repr((x.shape, exact.shape)).encode()))
                return (exact * (1 + size * mx.random.normal(exact.shape, key=key))).astype(
                    exact.dtype
                )

            monkeypatch.setattr(kind, "__call__", rounded)

    return emulate


@pytest.mark.parametrize(("dtype", "size"), [(mx.float32, 1e-3), (mx.float16, 6e-3)])
def test_the_self_check_tells_rounding_from_a_wrong_path(kernels_by_shape, dtype, size):
    def paths(name):
        network = tiny.network(name)
        network.set_dtype(dtype)
        return outlines_mlx.from_mlxlm(network, tiny.byte_tokenizer()).fast_paths

    kernels_by_shape(size)
    assert paths("llama") == paths("gemma3_text") == FastPaths(True, True, True, True)
    assert paths("lfm2") == FastPaths(True, True, True, False)
    assert not paths("mamba").batching and not paths("gemma2").batching


def test_a_path_that_is_off_is_reported_once(caplog):
    with caplog.at_level(logging.WARNING, "outlines_mlx"):
        tiny.model(), tiny.model("lfm2")
        assert not caplog.records
        model = tiny.model("gemma2")
        model.batch(["a", "b"], max_tokens=2), model.batch(["c", "d"], max_tokens=2)
    (message,) = caplog.messages
    assert "gemma2" in message and "batching (rows run one at a time)" in message


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("bits", [None, 8])
def test_the_logits_that_decide_a_ranking_are_float32(tied, bits):
    tokenizer = tiny.byte_tokenizer()
    network = tiny.network("llama", len(tokenizer), tie_word_embeddings=tied)
    head = network.model.embed_tokens if tied else network.lm_head
    labels = [tokenizer.convert_tokens_to_ids(label) for label in "abcd"]
    # Four rows so alike that their logits are often the same number in bfloat16.
    head.weight[mx.array(labels)] = (
        3 * head.weight[labels[0]] + 0.01 * head.weight[mx.array(labels)]
    )
    network.set_dtype(mx.bfloat16)
    if bits:
        nn.quantize(network, group_size=32, bits=bits)
    model = outlines_mlx.from_mlxlm(network, tokenizer)

    head = network.model.embed_tokens if tied else network.lm_head
    weights = head.weight.astype(mx.float32)
    if bits:
        scales, biases = head.scales.astype(mx.float32), head.biases.astype(mx.float32)
        weights = mx.dequantize(head.weight, scales, biases, group_size=32, bits=bits)
    for prompt in ([5, 6, 7], [50, 9], [300, 301, 302, 303]):
        hidden = network.model(mx.array([prompt]))[0, -1].astype(mx.float32)
        expected = np.array(weights[mx.array(labels)] @ hidden)
        ranking = model.rank(prompt, list("abcd"))
        got = np.array([ranking[label].logprob for label in "abcd"])
        assert len(set(got)) == 4 and got - got[0] == approx(expected - expected[0], abs=2e-4)
