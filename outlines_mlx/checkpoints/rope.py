"""Rotary embeddings as their makers define them, where mlx-lm takes a shortcut."""

import copy
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.rope_utils import SuScaledRoPE, YarnRoPE

from ..errors import LoadError
from .checks import built_with
from .config import Config

_BY_LENGTH = ("factor", "mscale")


def short_context(network: nn.Module) -> int | None:
    """The length past which LongRoPE changes from its short factors to other, long ones."""
    scaling, _ = _settings(network)
    if all(scaling.get(f"short_{key}") == scaling.get(f"long_{key}") for key in _BY_LENGTH):
        return None
    # mlx-vlm has a class of its own by this name.
    ropes = (each for each in network.modules() if type(each).__name__ == "SuScaledRoPE")
    return next((each.original_max_position_embeddings for each in ropes), None)


def with_makers_ropes(network: nn.Module, context_length: int | None) -> nn.Module:
    """`network`, or a copy that shares its weights and has the makers' frequencies.

    Cached keys depend on LongRoPE's factors, so one set serves the whole context.
    """
    scaling, base = _settings(network)
    if scaling.get("truncate") is False and _ropes(network, YarnRoPE):
        network = copy.deepcopy(network)
        for rope in _ropes(network, YarnRoPE):
            _stretch(rope, base, _yarn_factors(rope.dims, base, scaling))
    elif limit := short_context(network):
        kind = "long" if context_length and context_length > limit else "short"
        if _ropes(network, SuScaledRoPE):
            network = copy.deepcopy(network)
        elif kind == "long":
            raise LoadError(
                f"context_length must be at most {limit:,} for this model: past that, mlx-vlm "
                "mixes LongRoPE's short and long factors, so its numbers would be wrong"
            )
        for rope in _ropes(network, SuScaledRoPE):
            _stretch(rope, base, np.array(scaling[f"{kind}_factor"]))
            rope._scale = scaling.get(f"{kind}_mscale") or rope._scale
    return network


def _settings(network: nn.Module) -> tuple[Config, float]:
    """The rope scaling and the base that the network was built with."""
    for each in built_with(network):
        if getattr(each, "rope_scaling", None) and hasattr(each, "rope_theta"):
            return each.rope_scaling, each.rope_theta
    return {}, 0


def _ropes(network: nn.Module, kind: type) -> list[Any]:
    return [each for each in network.modules() if isinstance(each, kind)]


def _stretch(rope: Any, base: float, factors: np.ndarray) -> None:
    """Lengthen each wave by its factor. MLX's `freqs` are positions per radian."""
    rope._freqs = mx.array(factors * base ** (np.arange(len(factors)) / len(factors)), mx.float32)


def _yarn_factors(dims: int, base: float, scaling: Config) -> np.ndarray:
    """[dims / 2]. mlx-lm rounds the ends of the ramp to whole dimensions."""
    turns = np.array([scaling.get("beta_fast") or 32, scaling.get("beta_slow") or 1])
    per_radian = scaling["original_max_position_embeddings"] / (2 * np.pi * turns)
    ends = np.clip(dims / 2 * np.log(per_radian) / np.log(base), 0, dims - 1)
    return np.reciprocal(np.interp(np.arange(dims // 2), ends, [1, 1 / scaling["factor"]]))
