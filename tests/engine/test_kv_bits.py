"""A quantised KV cache: its numbers on every path, its size, and its refusals."""

import functools

import mlx.core as mx
import numpy as np
import pytest
import tiny
from mlx_lm.models.cache import KVCache, make_prompt_cache
from pytest import approx

import outlines_mlx
from outlines_mlx import checking
from outlines_mlx.engine.network import _PerTokenRope

PREFIX = list(range(30, 90))
NETWORKS = {
    "llama": {"head_dim": 64},
    "qwen3_5": {"head_dim": 32},
    # mlx-lm's own quantised cache takes no latent attention, shared keys or attention sinks.
    "deepseek_v3": {
        "kv_lora_rank": 64,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 32,
        "qk_nope_head_dim": 8,
        "v_head_dim": 8,
    },
    "gemma4_text": tiny.SHARED_KV,
    "gpt_oss": {
        "head_dim": 32,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "sliding_window": 8,
    },
}


class Lossy(KVCache):
    """Plain arrays, which have been through quantisation in a Hadamard basis."""

    def __init__(self, kv_bits):
        super().__init__()
        self.kv_bits = kv_bits

    def update_and_fetch(self, *arrays):
        return super().update_and_fetch(*map(self.round_trip, arrays))

    def round_trip(self, array):
        size = array.shape[-1]
        basis = functools.reduce(np.kron, [[[1, 1], [1, -1]]] * (size.bit_length() - 1))
        basis, sizes = mx.array(basis / size**0.5, mx.float32), (size, self.kv_bits)
        return mx.dequantize(*mx.quantize(array @ basis, *sizes), *sizes) @ basis


def assert_equals_a_lossy_pass(model, bits, prompt, completion):
    cache = [Lossy(bits) if hasattr(it, "keys") else it for it in make_prompt_cache(model.model)]
    ids = [token.id for token in completion.tokens]
    logits = model.model(mx.array([prompt + ids]), cache=cache)[0, len(prompt) - 1 :]
    table = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
    want = [row[token] for row, token in zip(table, ids, strict=False)]
    assert [token.logprob for token in completion.tokens] == approx(want, abs=5e-3)


@pytest.mark.parametrize("name", NETWORKS)
def test_batches_trees_and_prefixes_equal_a_plain_pass_with_the_same_loss(name):
    model = tiny.set_limits(tiny.model(name, kv_bits=4, **NETWORKS[name]), apart_cost_in_slots=0)
    prompts = [PREFIX + [100 + row] * (1 + row % 3) for row in range(10)]
    results = [model.complete_batch(prompts, max_tokens=4)[-1]]
    results += [each.completion for each in model.rank(prompts[-1], ["red wine", "blue sky"])]
    assert results[-1].usage.cached_tokens >= len(PREFIX)
    for result in results:
        assert_equals_a_lossy_pass(model, 4, prompts[-1], result)


def test_eight_bits_take_little_over_half_of_bfloat16_and_move_little():
    network, sizes, logprobs = tiny.network(head_dim=64), {}, {}
    network.set_dtype(mx.bfloat16)
    for bits in (None, 8, 4):
        model = outlines_mlx.from_mlxlm(network, tiny.byte_tokenizer(), kv_bits=bits)
        logprobs[bits] = model.rank(PREFIX, ["a", "b"])["a"].logprob
        sizes[bits] = model.prefix_cache.nbytes
    assert 0 < sizes[8] < 0.55 * sizes[None] and sizes[4] < 0.3 * sizes[None]
    assert logprobs[8] == approx(logprobs[None], abs=0.05)


@pytest.mark.filterwarnings("ignore:nothing is accepted")
def test_a_calibration_is_not_applied_across_kv_bits():
    plain, quantised = (tiny.model(head_dim=32, kv_bits=bits) for bits in (None, 8))
    rankings = plain.rank_batch([[5, row] for row in range(6, 46)], ["a", "b"])
    calibration = outlines_mlx.calibrate(rankings, ["a", "b"] * 20)
    calibration.apply(plain.rank([5, 50], ["a", "b"]))
    with pytest.raises(ValueError, match="model"):
        calibration.apply(quantised.rank([5, 50], ["a", "b"]))


@pytest.mark.parametrize(
    ("name", "bits", "error", "cause"),
    [
        ("llama", 8, outlines_mlx.LoadError, "llama: its heads have the size 8"),
        ("mamba2", 8, outlines_mlx.LoadError, "no keys and values"),
        ("llama", 3, ValueError, "must be 8, 4 or None"),
        ("llama", 8.0, ValueError, "must be 8, 4 or None"),
    ],
)
def test_what_cannot_be_quantised_says_why(name, bits, error, cause):
    with pytest.raises(error, match=cause):
        tiny.model(name, kv_bits=bits)


def test_the_check_of_a_device_tells_a_fault_from_the_loss(monkeypatch):
    monkeypatch.setattr(checking.findings, "_RUNS", 1)
    model = tiny.model(head_dim=32, kv_bits=8, context_length=200)
    monkeypatch.setattr(_PerTokenRope, "__call__", lambda self, x, offset: self._inner(x))
    wrong = {each.work for each in checking.examine(model) if not each.is_right}
    assert wrong - {"a JSON record"} == {"35 labels"}
