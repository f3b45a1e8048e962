"""Adapters in PEFT's format, against a network into whose weights they were merged by hand."""

import json

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import tiny

import outlines_mlx
from outlines_mlx import LoadError
from outlines_mlx.checkpoints import peft

TOKENS = list(range(5, 25))
QUERY, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"
SHAPES = {QUERY: (32, 4, 32), DOWN: (32, 2, 64)}  # outputs, rank, inputs


def save_adapter(folder, shapes=SHAPES, extra=None, **settings):
    """Returns what each layer's factors multiply to."""
    folder.mkdir()
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "use_dora": False, "loftq_config": {}}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    mx.random.seed(1)
    weights, products = dict(extra or {}), {}
    for name, (outputs, rank, inputs) in shapes.items():
        down, up = 0.2 * mx.random.normal((rank, inputs)), 0.2 * mx.random.normal((outputs, rank))
        weights[f"base_model.model.{name}.lora_A.weight"] = down
        weights[f"base_model.model.{name}.lora_B.weight"] = up
        products[name] = up @ down
    mx.save_safetensors(str(folder / "adapter_model.safetensors"), weights)
    return products


@pytest.mark.parametrize(
    ("settings", "scales"),
    [
        ({"rank_pattern": {"down_proj": 2}, "lora_dropout": 0.5}, (2, 4)),
        ({"use_rslora": True}, (4, 8 / 2**0.5)),
        ({"alpha_pattern": {"q_proj": 2}}, (0.5, 4)),
    ],
)
def test_an_adapter_gives_the_numbers_of_the_merged_model(tmp_path, settings, scales):
    tiny.save_checkpoint(tmp_path)
    products = save_adapter(tmp_path / "lora", **settings)
    merged = tiny.network()
    layers = dict(merged.named_modules())
    for (name, product), scale in zip(products.items(), scales, strict=True):
        layers[name].weight += scale * product
    wanted = tiny.reference_logprobs(outlines_mlx.from_mlxlm(merged, tiny.byte_tokenizer()), TOKENS)
    model = outlines_mlx.load(tmp_path, adapter_path=tmp_path / "lora")
    np.testing.assert_allclose(tiny.reference_logprobs(model, TOKENS), wanted, atol=1e-4)
    base, adapted = outlines_mlx.load(tmp_path)._engine.fingerprint, model._engine.fingerprint
    assert base["adapter"] != adapted["adapter"]


def test_an_adapter_applies_to_quantised_layers(tmp_path):
    products = save_adapter(tmp_path / "lora")
    network, inputs = tiny.network(), mx.random.normal((3, 64))
    nn.quantize(network, group_size=32)
    wanted = network.layers[1].mlp.down_proj(inputs) + 4 * inputs @ products[DOWN].T
    peft.apply_adapter(network, tmp_path / "lora")
    np.testing.assert_allclose(network.layers[1].mlp.down_proj(inputs), wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"alora_invocation_tokens": [5]}, "alora"),
        ({"extra": {"base_model.model.lm_head.weight": mx.zeros((420, 32))}}, "lm_head"),
        ({"shapes": {"model.layers.7.mlp.up_proj": (64, 4, 32)}}, "layers.7"),
    ],
)
def test_other_kinds_of_adapter_are_named_with_the_way_to_convert(tmp_path, settings, cause):
    tiny.save_checkpoint(tmp_path)
    save_adapter(tmp_path / "lora", **settings)
    with pytest.raises(LoadError, match=f"PEFT.*{cause}.*merge_and_unload"):
        outlines_mlx.load(tmp_path, adapter_path=tmp_path / "lora")


def test_a_model_for_text_leaves_out_what_adapts_its_vision_tower(tmp_path):
    tiny.save_checkpoint(tmp_path)
    save_adapter(tmp_path / "text")
    save_adapter(tmp_path / "both", SHAPES | {"model.vision_tower.layers.0.q_proj": (8, 4, 8)})
    text, both = (outlines_mlx.load(tmp_path, adapter_path=tmp_path / n) for n in ("text", "both"))
    assert (tiny.reference_logprobs(text, TOKENS) == tiny.reference_logprobs(both, TOKENS)).all()


def test_an_adapter_needs_its_own_base_model(tmp_path):
    tiny.save_checkpoint(tmp_path, intermediate_size=48)
    save_adapter(tmp_path / "lora")
    with pytest.raises(LoadError, match="another model"):
        outlines_mlx.load(tmp_path, adapter_path=tmp_path / "lora")
    with pytest.raises(LoadError, match=r"base model.*adapter_path"):
        outlines_mlx.load(tmp_path / "lora")
