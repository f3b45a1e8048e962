"""A checkpoint gives the same numbers in any spelling of its config, or is refused."""

import copy
import json

import mlx_lm
import numpy as np
import pytest
import tiny
from transformers import AutoConfig

import outlines_mlx
from outlines_mlx import ContextLengthError, LoadError
from outlines_mlx.checkpoints.config import normalise

TOKENS = list(range(5, 45))
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = {"type": "longrope", "short_factor": [1.0, 2.0], "long_factor": [1.0, 2.0]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
EXPERTS |= {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
WINDOWS = {"sliding_window": 8, "sliding_window_pattern": 2, "num_hidden_layers": 4}
SPELLINGS = [
    ("llama", {}),
    ("llama", {"rope_scaling": LLAMA3}),
    ("qwen2", {"rope_scaling": YARN}),
    ("qwen3_moe", EXPERTS),
    ("phi3", {"partial_rotary_factor": 0.5, "rope_scaling": LONG, "pad_token_id": 0}),
    ("gemma3_text", {"rope_local_base_freq": 7.0, "rope_scaling": LINEAR}),
    ("cohere2", WINDOWS),
    ("gemma4_text", WINDOWS | {"global_head_dim": 16, "final_logit_softcapping": 30.0,
                               "num_kv_shared_layers": 0,
                               "vocab_size_per_layer_input": 420, "hidden_size_per_layer_input": 8,
                               "layer_types": ["sliding_attention", "full_attention"] * 2}),
    ("gpt_neox", {"rotary_emb_base": 50, "rotary_pct": 0.5, "layer_norm_eps": 1e-5,
                  "num_key_value_heads": 4}),
]  # fmt: skip


def save_again(folder):
    AutoConfig.from_pretrained(folder).save_pretrained(folder)


def edit(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def logprobs(model):
    return tiny.reference_logprobs(model, TOKENS)


@pytest.mark.parametrize(("architecture", "settings"), SPELLINGS)
def test_a_config_that_transformers_saved_again_gives_the_same_numbers(
    tmp_path, architecture, settings
):
    tiny.save_checkpoint(tmp_path, None, architecture, rope_theta=50.0, **copy.deepcopy(settings))
    before = logprobs(outlines_mlx.from_mlxlm(*mlx_lm.load(tmp_path)))
    save_again(tmp_path)
    assert "rope_parameters" in (tmp_path / "config.json").read_text()
    np.testing.assert_allclose(logprobs(outlines_mlx.load(tmp_path)), before, atol=1e-5)


def test_layer_types_that_transformers_renamed_get_their_old_names():
    saved = {
        "model_type": "granitemoehybrid",
        "layer_types": ["linear_attention", "full_attention"],
    }
    assert normalise(saved)["layer_types"] == ["mamba", "attention"]


def test_the_text_section_of_a_config_is_read_in_the_same_way():
    rope = {"rope_theta": 50.0, "rope_type": "default", "mrope_section": [1, 1, 2]}
    saved = {"tie_word_embeddings": False, "text_config": {"rope_parameters": rope}}
    untouched = copy.deepcopy(saved)
    text = normalise(saved)["text_config"]
    assert (text["rope_theta"], text["tie_word_embeddings"]) == (50.0, False)
    assert text["rope_scaling"]["mrope_section"] == [1, 1, 2]
    assert saved == untouched


def test_scaling_that_was_added_by_hand_is_applied(tmp_path):
    tiny.save_checkpoint(tmp_path, rope_theta=50.0)
    save_again(tmp_path)
    edit(tmp_path, rope_scaling=YARN)
    wanted = logprobs(tiny.model(rope_theta=50.0, rope_scaling=YARN))
    np.testing.assert_allclose(logprobs(outlines_mlx.load(tmp_path)), wanted, atol=1e-5)


def test_a_network_that_mlx_lm_built_from_defaults_is_refused(tmp_path):
    tiny.save_checkpoint(tmp_path, rope_theta=50.0)
    save_again(tmp_path)
    with pytest.raises(LoadError, match=r"rope_theta=50.*outlines_mlx\.load"):
        outlines_mlx.from_mlxlm(*mlx_lm.load(tmp_path))
    outlines_mlx.from_mlxlm(*mlx_lm.load(tmp_path, model_config={"rope_theta": 50.0}))
    # The folder says nothing about a network that only borrows its tokenizer.
    outlines_mlx.from_mlxlm(tiny.network(hidden_size=16), mlx_lm.load(tmp_path)[1])


BY_LAYER = {"full_attention": {"rope_theta": 1e4}, "sliding_attention": LINEAR}
UNEVEN = ["sliding_attention", "full_attention", "full_attention", "sliding_attention"]


@pytest.mark.parametrize(
    ("architecture", "settings", "cause"),
    [
        ("qwen3_moe", EXPERTS | {"rope_scaling": YARN}, "rope scaling 'yarn'"),
        ("glm", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("gemma3_text", WINDOWS | {"layer_types": UNEVEN}, "layer_types"),
        ("gemma3_text", {"layer_types": UNEVEN[:2], "rope_parameters": BY_LAYER}, "sliding_att"),
    ],
)
def test_a_setting_that_mlx_lm_would_ignore_is_named(tmp_path, architecture, settings, cause):
    tiny.save_checkpoint(tmp_path, None, architecture, **settings)
    with pytest.raises(LoadError, match=f"{cause}.*{architecture}"):
        outlines_mlx.load(tmp_path)


def test_the_context_ends_at_a_window_that_mlx_lm_would_ignore(tmp_path, caplog):
    tiny.save_checkpoint(tmp_path, model_type="mistral", sliding_window=16)
    with pytest.raises(ContextLengthError, match="16"):
        outlines_mlx.load(tmp_path).complete(TOKENS)
    assert "sliding window" in caplog.text
    assert outlines_mlx.load(tmp_path, context_length=64).context_length == 64


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "gemma3_text"])
def test_a_window_that_is_applied_or_unused_leaves_the_context(tmp_path, architecture):
    tiny.save_checkpoint(tmp_path, None, architecture, sliding_window=16)
    assert outlines_mlx.load(tmp_path).context_length == 2048
