"""Rotary settings that mlx-vlm would get wrong are mended or refused."""

import json

import mlx.core as mx
import numpy as np
import pytest
import tiny
import tiny_vision
from mlx_vlm.models import phi3

import outlines_mlx
from outlines_mlx import LoadError
from outlines_mlx.checkpoints.rope import short_context, with_makers_ropes


def with_text_settings(folder, architecture, **settings):
    path = tiny_vision.save_checkpoint(folder, architecture) / "config.json"
    text = json.loads(path.read_text())["text_config"]
    text.pop("rope_global_base_freq", None)
    tiny_vision.update(path, {"text_config": text | settings})
    return folder


def test_gemma_3_takes_its_global_base_from_rope_theta(tmp_path):
    folder = with_text_settings(tmp_path, "gemma3", rope_theta=50.0)
    layers = outlines_mlx.load(folder, vision=True).model.language_model.layers
    rope = next(each.self_attn.rope for each in layers if not each.self_attn.is_sliding)
    turned = rope(mx.array([[[[1.0] * 4 + [0.0] * 4]]]), offset=9)
    angles = 9 * 50.0 ** -(np.arange(4) / 4)
    np.testing.assert_allclose(turned.flatten(), [*np.cos(angles), *np.sin(angles)], atol=1e-5)


def test_a_refusal_names_mlx_vlm(tmp_path):
    ropes = {"full_attention": {"rope_theta": 1e4}}
    ropes["sliding_attention"] = {"rope_type": "linear", "factor": 4.0}
    types = ["sliding_attention", "full_attention"]
    folder = with_text_settings(tmp_path, "gemma3", layer_types=types, rope_parameters=ropes)
    with pytest.raises(LoadError, match="mlx-vlm does not apply"):
        outlines_mlx.load(folder, vision=True)


def test_longrope_of_mlx_vlm_is_held_to_its_short_factors():
    scaling = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    settings = tiny.config("phi3", 420, rope_scaling=scaling, original_max_position_embeddings=64)
    network = phi3.Model(phi3.ModelConfig.from_dict(settings))
    assert short_context(network) == 64
    assert with_makers_ropes(network, 64) is network
    with pytest.raises(LoadError, match="at most 64"):
        with_makers_ropes(network, 65)
