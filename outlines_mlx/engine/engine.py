"""One network, with all that the calls on it share."""

import mlx.core as mx
import mlx.nn as nn

from ..compat import host
from . import device
from .kv.caches import arrays_in
from .kv.prefix_cache import PrefixCache
from .network import Network
from .selfcheck import examine

# The default batch is as many rows of this length as memory allows. Longer rows run fewer at once.
_SHORT_ROW = 128


class Engine:
    def __init__(self, module: nn.Module, vocabulary_size: int, context_length: int | None) -> None:
        mx.eval(module.state)  # Rotary tables are lazy, and so tied to the loading thread.
        self.network = Network(module)
        with device.turn():
            self.profile = profile = examine(self.network, vocabulary_size)
        weight_bytes = sum(array.nbytes for array in arrays_in(module.parameters()))
        self.limits = device.limits_for(
            module, weight_bytes, profile.logit_width, profile.slot_bytes
        )
        self.context_length = context_length
        self.prefix_cache = PrefixCache(min(1 << 30, host.physical_memory() // 16))
        self.batch_bytes = self.limits.free_bytes // 2
        self.chosen_batch_size: int | None = None

    @property
    def max_batch_size(self) -> int:
        fitting = self.limits.free_bytes // 2 // max(1, self.row_bytes(_SHORT_ROW))
        return self.chosen_batch_size or min(self.limits.rows, max(1, fitting))

    def row_bytes(self, length: int) -> int:
        return self.profile.state_bytes + self.profile.slot_bytes * length
