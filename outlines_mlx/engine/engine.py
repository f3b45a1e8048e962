"""One network, with all that the calls on it share."""

from typing import TYPE_CHECKING

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from ..results.decision import digest
from . import device
from .kv.caches import arrays_in
from .kv.prefix_cache import PrefixCache
from .network import Network
from .selfcheck import examine

if TYPE_CHECKING:
    from .draft_model import DraftModel

# The default batch is as many rows of this length as memory allows. Longer rows run fewer at once.
_SHORT_ROW = 128
# What mlx-lm's LoRA and DoRA layers add to a network's weights.
_ADAPTER_WEIGHTS = ("lora_a", "lora_b", "m")
_HEAD_COUNTS, _USUAL_HEADS = ("num_attention_heads", "n_heads", "num_heads", "n_head"), 32
_SAMPLED_WEIGHTS = 64  # of each array


class Engine:
    def __init__(
        self,
        module: nn.Module,
        vocabulary_size: int,
        context_length: int | None,
        kv_bits: int | None = None,
    ) -> None:
        mx.eval(module.state)  # Rotary tables are lazy, and so tied to the loading thread.
        self.network = Network(module)
        with device.locked():
            self.profile = profile = examine(self.network, vocabulary_size, kv_bits)
            self.fingerprint = fingerprint(module)
        if kv_bits:  # It changes the numbers, as other weights would.
            self.fingerprint["model"] += f"+kv{kv_bits}"
        heads = next(filter(None, map(self.network.setting, _HEAD_COUNTS)), _USUAL_HEADS)
        weight_bytes = sum(array.nbytes for array in arrays_in(module.parameters()))
        self.limits = device.limits_for(
            module, weight_bytes, profile.logit_width, profile.slot_bytes, heads, profile.head_sizes
        )
        self.context_length = context_length
        free = self.limits.free_bytes
        # The last quarter is for what a pass computes.
        self.prefix_cache = PrefixCache(free // 3, ceiling=weight_bytes + free * 3 // 4)
        self.batch_bytes = free // 2
        self.chosen_batch_size: int | None = None
        self.draft_model: DraftModel | None = None
        self.draft_tokens: int | None = None

    @property
    def max_batch_size(self) -> int:
        fitting = self.limits.free_bytes // 2 // max(1, self.row_bytes(_SHORT_ROW))
        return self.chosen_batch_size or min(self.limits.rows, max(1, fitting))

    def row_bytes(self, length: int) -> int:
        """A sliding window also holds the tokens of the last pass."""
        return self.profile.row_size.at(length, self.limits.tokens)


def fingerprint(module: nn.Module) -> dict[str, str]:
    """Digests of a sample of the weights, which retraining changes though the name stays.

    They are rounded to bfloat16, so that a checkpoint is the same in float32 on a CPU.
    """
    samples: dict[str, list[mx.array]] = {"model": [], "adapter": []}
    for path, array in dict(tree_flatten(module.parameters())).items():
        is_adapter = path.rpartition(".")[2] in _ADAPTER_WEIGHTS
        samples["adapter" if is_adapter else "model"].append(_sample(array).astype(mx.bfloat16))
    mx.eval(samples)
    return {name: digest([each.tolist() for each in own]) for name, own in samples.items()}


def _sample(array: mx.array) -> mx.array:
    """Evenly spaced elements. They are picked by their coordinates: no axis can hold 2**31."""
    if array.size <= 1:
        return array.reshape(-1)
    places = np.arange(0, array.size, 1 + array.size // _SAMPLED_WEIGHTS)
    return array[tuple(map(mx.array, np.unravel_index(places, array.shape)))]
