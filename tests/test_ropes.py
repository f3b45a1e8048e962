"""Rotary embeddings give their makers' numbers, by the formulas in NumPy."""

import math

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import tiny

import outlines_mlx
from outlines_mlx import ContextLengthError

TOKENS = list(range(5, 45))
BASE = 50.0
PLAIN = BASE ** -(np.arange(4) / 4)
SHORT, LONG = [1.0, 1.1, 1.3, 1.5], [1.5, 3.0, 9.0, 20.0]
SCALING = {"type": "longrope", "short_factor": SHORT, "long_factor": LONG}
PHI = {"rope_theta": BASE, "rope_scaling": SCALING, "original_max_position_embeddings": 64}
PHI_SCALE = math.sqrt(1 + math.log(2048 / 64) / math.log(64))
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


class Rotation(nn.Module):
    def __init__(self, frequencies, scale):
        super().__init__()
        self.frequencies, self.scale = frequencies, scale

    def __call__(self, x):
        angles = np.outer(np.arange(x.shape[-2]), self.frequencies)
        first, second = np.split(np.array(x), 2, axis=-1)
        turned = self.scale * (first + 1j * second) * np.exp(1j * angles)
        return mx.array(np.concatenate([turned.real, turned.imag], axis=-1), mx.float32)


def assert_rotates(model, network, frequencies, scale):
    """`model` scores as `network` does with these frequencies."""
    for layer in network.layers:
        layer.self_attn.rope = Rotation(frequencies, scale)
    logprobs = np.array(nn.log_softmax(network(mx.array([TOKENS]))[0]))
    wanted = logprobs[np.arange(len(TOKENS) - 1), TOKENS[1:]]
    scored = model.score(TOKENS[1:], prompt=TOKENS[:1])
    np.testing.assert_allclose([each.logprob for each in scored.tokens], wanted, atol=2e-4)


@pytest.mark.parametrize(("length", "factors"), [(None, SHORT), (64, SHORT), (65, LONG)])
def test_longrope_has_the_factors_of_its_context(tmp_path, length, factors):
    model = outlines_mlx.load(
        tiny.save_checkpoint(tmp_path, None, "phi3", **PHI), context_length=length
    )
    assert_rotates(model, tiny.network("phi3", **PHI), PLAIN / factors, PHI_SCALE)


def test_short_factors_come_with_their_own_scale():
    settings = PHI | EXPERTS | {"rope_scaling": SCALING | {"short_mscale": 1.1, "long_mscale": 1.4}}
    model = tiny.model("phimoe", **settings)
    assert_rotates(model, tiny.network("phimoe", **settings), PLAIN / SHORT, 1.1)


def test_the_context_ends_with_the_short_factors(caplog):
    with pytest.raises(ContextLengthError, match="64"):
        tiny.model("phi3", **PHI).complete(TOKENS * 2)
    assert "a larger context_length" in caplog.text
    alike = PHI | {"rope_scaling": SCALING | {"long_factor": SHORT}}
    assert tiny.model("phi3", **alike).context_length == 2048


def test_the_callers_network_is_not_changed():
    network, tokens = tiny.network("phi3", **PHI), mx.array([TOKENS])
    before = np.array(network(tokens))
    model = outlines_mlx.from_mlxlm(network, tiny.byte_tokenizer())
    np.testing.assert_array_equal(network(tokens), before)
    own, given = (np.asarray(each.lm_head.weight) for each in (model.model, network))
    assert np.shares_memory(own, given)


@pytest.mark.parametrize("truncate", [False, True])
def test_yarn_rounds_the_ends_of_its_ramp_only_if_asked(truncate):
    yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 256}
    settings = EXPERTS | {"rope_theta": BASE, "rope_scaling": yarn | {"truncate": truncate}}
    low, high = (4 * math.log(256 / (turns * 2 * math.pi), BASE) for turns in (32, 1))
    if truncate:
        low, high = math.floor(low), math.ceil(high)
    ramp = np.clip((np.arange(4) - low) / (high - low), 0, 1)
    frequencies = PLAIN * (1 - ramp) + PLAIN / 32 * ramp
    model, network = tiny.model("gpt_oss", **settings), tiny.network("gpt_oss", **settings)
    assert_rotates(model, network, frequencies, 1 + 0.1 * math.log(32))
