"""Applying a LoRA adapter in the format of PEFT, which transformers, TRL and Unsloth save."""

import json
import math
import re
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten
from mlx_lm.tuner.lora import LoRALinear

from ..errors import LoadError
from .config import Config

_WEIGHTS = "adapter_model.safetensors"
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
_FOR_PICTURES = re.compile(r"vision|visual|multi_modal_projector|audio")
# These change what an adapter computes, and may add no weights by which that could be seen.
_VARIANT = re.compile(r"use_(?!rslora)\w+|alora_\w+|layer_replication|(?!eva)\w+(?<!loftq)_config")
# Other ways to start, such as PiSSA, change the weights of the base model too.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# mlx-lm scales or reorders these architectures' weights, so an adapter's would not fit them.
_REWRITTEN = ("falcon_h1", "muse_spark")


def is_peft(folder: Path) -> bool:
    return any(folder.glob("adapter_model.*")) and not (folder / "adapters.safetensors").exists()


def apply_adapter(network: nn.Module, folder: Path) -> None:
    """The factors stay beside each weight, as in PEFT: merging would round them away."""
    config = json.loads((folder / "adapter_config.json").read_text(encoding="utf-8"))
    _check_plain(config)
    if (architecture := getattr(network, "model_type", None)) in _REWRITTEN:
        raise _refusal(f"is for {architecture}")
    if not (folder / _WEIGHTS).is_file():
        raise _refusal(f"has no {_WEIGHTS}")
    weights = dict(mx.load(str(folder / _WEIGHTS)))  # type: ignore[arg-type]
    factors: dict[str, list[mx.array]] = {}
    for key, weight in sorted(weights.items()):
        if not (found := _FACTOR.fullmatch(key)):
            raise _refusal(f"holds {key}")
        factors.setdefault(found[1], []).append(weight)

    layers = {_layer_key(path): (path, module) for path, module in network.named_modules()}
    adapted = []
    for name, (down, up) in factors.items():  # [rank, inputs], [outputs, rank]
        if _FOR_PICTURES.search(name) and not hasattr(network, "vision"):
            continue  # Loaded for text, the model has no such part.
        path, layer = layers.get(_layer_key(name), (name, None))
        if not isinstance(layer, nn.Linear | nn.QuantizedLinear):
            raise _refusal(f"adapts {name}, which is no linear layer of this network")
        lora = LoRALinear.from_base(layer, r=len(down), scale=_scale(config, name, len(down)))
        if (lora.lora_a.shape, lora.lora_b.shape) != (down.T.shape, up.T.shape):
            raise LoadError(f"the adapter is for another model: {name} has another shape")
        lora.lora_a, lora.lora_b = down.T, up.T
        adapted.append((path, lora))
    network.update_modules(tree_unflatten(adapted))
    network.eval()


def _check_plain(config: Config) -> None:
    if config.get("peft_type") != "LORA":
        raise _refusal(f"is of the type {config.get('peft_type')}")
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        raise _refusal(f"was started by {config['init_lora_weights']}")
    for key, value in config.items():
        if value and _VARIANT.fullmatch(key):
            raise _refusal(f"sets {key}")


def _layer_key(path: str) -> tuple[str, ...]:
    """transformers and mlx-lm name a layer alike, but for the wrappers around it."""
    wrappers = ("model", "language_model", "transformer")
    return tuple(part for part in path.split(".") if part not in wrappers)


def _scale(config: Config, name: str, rank: int) -> float:
    patterns = config.get("alpha_pattern") or {}
    own = (alpha for end, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({end})", name))
    alpha = next(own, config["lora_alpha"])
    return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _refusal(cause: str) -> LoadError:
    return LoadError(
        f"only plain LoRA is applied from PEFT's format, and this adapter {cause}; merge it into "
        "its base model with PEFT's merge_and_unload(), save that, and load the folder"
    )
