"""Whether the network that mlx-lm or mlx-vlm built is the one that a config.json describes."""

import copy
import dataclasses
from typing import Any

import mlx.nn as nn
from mlx_lm.models.cache import RotatingKVCache, make_prompt_cache
from transformers import AutoConfig

from ..errors import LoadError
from .config import FULL, SLIDING, Config, has_rope_by_layer, normalise, rope_type, text_section


def is_built_from(network: nn.Module, saved: Config) -> bool:
    """Whether mlx-lm built `network` from a config like `saved`, which may be another model's."""
    if not (saved and type(network).__module__.startswith("mlx_lm.")):
        return False
    built, config = built_with(network), text_section(saved)
    wanted = {"model_type": saved.get("model_type"), "hidden_size": config.get("hidden_size")}
    return all(
        any(getattr(each, name, None) == value for each in built) for name, value in wanted.items()
    )


def check_network(network: nn.Module, saved: Config) -> None:
    """Refuse a network that departs from `saved`, the config that it was built from."""
    config = text_section(normalise(saved))
    library = "mlx-vlm" if type(network).__module__.startswith("mlx_vlm.") else "mlx-lm"
    if missed := _missed_setting(network, text_section(saved), config):
        raise LoadError(
            f"{library} did not find {missed} in config.json, where it has a newer name, and took "
            "a default that gives wrong numbers; load the model with outlines_mlx.load"
        )
    for find in (_ignored_scaling, _ignored_share, _ignored_layer_rope, _ignored_layer_types):
        if ignored := find(network, config):
            raise LoadError(
                f"the checkpoint has {ignored}, which {library} does not apply to the "
                f"architecture {saved['model_type']}, so its numbers would be wrong"
            )


def ignored_window(network: nn.Module, saved: Config) -> int | None:
    """A sliding window that the network lacks. Its numbers are right up to that length only."""
    config = _with_defaults(text_section(saved))
    is_used = SLIDING in (config.get("layer_types") or [SLIDING])
    return config.get("sliding_window") if is_used and not any(_windowed(network)) else None


def built_with(network: nn.Module) -> list[Any]:
    """The dataclasses from which the network and its parts were built."""
    held = [each for module in network.modules() for each in vars(module).values()]
    return list({id(each): each for each in held if dataclasses.is_dataclass(each)}.values())


def _with_defaults(config: Config) -> Config:
    """As transformers completes `config`, less a window that the architecture does not read."""
    settings = {key: value for key, value in config.items() if key != "rope_scaling"}  # Deprecated.
    try:
        completed = AutoConfig.for_model(**copy.deepcopy(settings))
    except Exception:  # It does not know the architecture, or is stricter than mlx-lm.
        return {}
    unread = {} if hasattr(type(completed), "sliding_window") else {"sliding_window": None}
    return dict(completed.to_dict() | unread)


def _missed_setting(network: nn.Module, saved: Config, config: Config) -> str | None:
    """A setting that the network has at its default, as the config has it under a newer name."""
    for arguments in built_with(network):
        if has_rope_by_layer(saved) and hasattr(arguments, "rope_parameters"):
            continue  # It reads the new names, and leaves the old ones unused.
        for field in dataclasses.fields(arguments):
            name, value = field.name, getattr(arguments, field.name)
            # Networks that take a list of layers know it under both of its names.
            is_renamed = saved.get(name) is None and not isinstance(config.get(name), list | None)
            if is_renamed and value == field.default != config[name]:
                return f"{name}={config[name]}"
    return None


def _ignored_scaling(network: nn.Module, config: Config) -> str | None:
    scaling = config.get("rope_scaling") or {}
    ropes = [each for each in network.modules() if "rope" in type(each).__name__.lower()]
    if _is_scaled(scaling) and ropes and all(map(_is_plain, ropes)):
        return f"the rope scaling {rope_type(scaling)!r}"
    return None


def _ignored_share(network: nn.Module, config: Config) -> str | None:
    completed = _with_defaults(config)
    share = (completed.get("rope_parameters") or {}).get("partial_rotary_factor") or 1
    sizes = {each.dims for each in network.modules() if _is_plain(each)}
    if share < 1 and sizes == {completed.get("head_dim")}:
        return f"a partial_rotary_factor of {share}"
    return None


def _ignored_layer_rope(network: nn.Module, config: Config) -> str | None:
    for layer, layer_type in zip(network.layers, config.get("layer_types") or [], strict=False):
        wanted = (config.get("rope_parameters") or {}).get(layer_type) or {}
        for rope in filter(_is_plain, layer.modules()):
            is_whole = rope.dims == config.get("head_dim")
            lacks_share = is_whole and (wanted.get("partial_rotary_factor") or 1) < 1
            if (
                _is_scaled(wanted)
                or lacks_share
                or rope.base != wanted.get("rope_theta", rope.base)
            ):
                return f"separate rope_parameters for {layer_type}"
    return None


def _ignored_layer_types(network: nn.Module, config: Config) -> str | None:
    types, windowed = config.get("layer_types") or [], _windowed(network)
    # Layers that share the keys of earlier ones have no cache, so the lists may differ in length.
    differs = any(own != (kind == SLIDING) for own, kind in zip(windowed, types, strict=False))
    if differs and any(windowed) and {*types} <= {FULL, SLIDING}:
        return "its own order of layer_types"
    return None


def _is_scaled(rope: Config) -> bool:
    """Dynamic scaling does nothing within the checkpoint's context."""
    return rope_type(rope) not in ("default", "dynamic") and rope.get("factor") != 1


def _is_plain(rope: nn.Module) -> bool:
    return type(rope) is nn.RoPE and rope.scale == 1


def _windowed(network: nn.Module) -> list[bool]:
    parts = (getattr(each, "caches", [each]) for each in make_prompt_cache(network))
    return [any(isinstance(each, RotatingKVCache) for each in own) for own in parts]
