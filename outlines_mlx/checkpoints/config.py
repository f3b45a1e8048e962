"""A config.json in the spelling that mlx-lm and mlx-vlm read.

transformers 5 saves many settings under new names. Most architectures on MLX know only the old
ones, and take a default in their place without a word.
"""

from collections.abc import Mapping
from typing import Any

from transformers import CONFIG_MAPPING

Config = Mapping[str, Any]

TEXT_SECTIONS = ("text_config", "language_config", "llm_config", "decoder")
FULL, SLIDING = "full_attention", "sliding_attention"


def normalise(config: Config) -> dict[str, Any]:
    """`config` with each setting under its older names too, in every section. It is not changed."""
    result = {
        key: normalise(value) if _is_section(key, value) else value for key, value in config.items()
    }
    # An output layer of its own would be dropped if the text's section did not ask for it.
    if config.get("tie_word_embeddings") is False and result.get("text_config"):
        result["text_config"].setdefault("tie_word_embeddings", False)
    if config.get("model_type") == "granitemoehybrid" and config.get("layer_types"):
        older = {"linear_attention": "mamba", FULL: "attention"}
        result["layer_types"] = [older.get(each, each) for each in config["layer_types"]]
    return _aliases(config) | _layer_settings(config) | result | _rope_settings(config)


def text_section(config: Config) -> Config:
    return next((config[key] for key in TEXT_SECTIONS if _is_section(key, config.get(key))), config)


def rope_parameters(config: Config, layer_type: str) -> Config:
    """The rotary embedding of one type of layer, if it is written in transformers 5's way."""
    rope = config.get("rope_parameters") or {}
    return (rope.get(layer_type) or {}) if has_rope_by_layer(config) else rope


def has_rope_by_layer(config: Config) -> bool:
    return any(isinstance(each, Mapping) for each in (config.get("rope_parameters") or {}).values())


def rope_type(rope: Config) -> str:
    """transformers may save its default under the new key, beside a type under the old one."""
    named = (rope.get(key) for key in ("rope_type", "type"))
    return next((each for each in named if each not in (None, "default", "mrope")), "default")


def _is_section(key: str, value: object) -> bool:
    return isinstance(value, Mapping) and (key in TEXT_SECTIONS or "model_type" in value)


def _aliases(config: Config) -> dict[str, Any]:
    """The names that transformers accepts for a setting, but does not save."""
    if config.get("model_type") not in CONFIG_MAPPING:
        return {}
    names = CONFIG_MAPPING[config["model_type"]].attribute_map
    return {alias: config[name] for alias, name in names.items() if name in config}


def _layer_settings(config: Config) -> dict[str, Any]:
    """What is now listed layer by layer was once a period, or a setting of the global layers."""
    settings: dict[str, Any] = {}
    types = config.get("layer_types") or []
    if FULL in types and SLIDING in types:
        settings["sliding_window_pattern"] = types.index(FULL) + 1
    if FULL in types and "linear_attention" in types:
        settings["full_attention_interval"] = types.index(FULL) + 1
    if config.get("per_layer_config") is not None:
        overrides: Config = next(iter(config["per_layer_config"].values()), {})
        settings["global_head_dim"] = overrides.get("head_dim", config.get("head_dim"))
        settings["num_global_key_value_heads"] = overrides.get("num_key_value_heads")
    return settings


def _rope_settings(config: Config) -> dict[str, Any]:
    scaling = dict(rope_parameters(config, FULL) or config.get("rope_scaling") or {})
    if "rope_theta" not in scaling:
        return {}
    theta = scaling.pop("rope_theta")
    settings = {"rope_theta": theta, "rotary_emb_base": theta}
    if local_theta := rope_parameters(config, SLIDING).get("rope_theta"):
        settings |= {"rope_local_base_freq": local_theta, "swa_rope_theta": local_theta}
    if share := scaling.get("partial_rotary_factor"):
        settings |= {"partial_rotary_factor": share, "rotary_pct": share}

    kind = rope_type(scaling)
    if config.get("rope_scaling"):
        return settings  # Model cards tell users to add it by hand, and it wins in transformers.
    if kind != "default":
        return settings | {"rope_scaling": scaling | {"type": kind, "rope_type": kind}}
    if "mrope_section" in scaling:
        return settings | {"rope_scaling": {"type": kind} | scaling}
    return settings | {"rope_scaling": None}
