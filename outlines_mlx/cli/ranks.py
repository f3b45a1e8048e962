"""The processes that share a job: one, or those that `mlx.launch` started."""

import json
import os
from pathlib import Path
from typing import Any

from .failures import CommandError


def is_launched() -> bool:
    if "MLX_RANK" not in os.environ:
        return "OMPI_COMM_WORLD_RANK" in os.environ
    hosts = os.environ.get("MLX_HOSTFILE")  # For a ring of one, the launcher leaves it empty.
    return hosts is None or bool(Path(hosts).read_text().strip())


class Ranks:
    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        if is_launched():
            import mlx.core as mx

            try:
                # Strict, or ranks that cannot meet would each do the whole job alone.
                self._group = mx.distributed.init(strict=True)
            except RuntimeError as error:
                raise CommandError(f"cannot reach the other ranks: {error}") from error
            self.rank, self.size = self._group.rank(), self._group.size()

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def owns(self, row: int) -> bool:
        return row % self.size == self.rank

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, which is JSON data, in rank order. All ranks must call it."""
        if self.size == 1:
            return [value]
        import numpy as np

        data = json.dumps(value).encode()
        longest = int(self._all_gather(np.array([len(data)], np.int64)).max())
        gathered = self._all_gather(np.frombuffer(data.ljust(longest), np.uint8))
        return [json.loads(part.tobytes()) for part in gathered.reshape(self.size, longest)]

    def from_leader(self, value: Any) -> Any:
        return self.gather(value if self.leads else None)[0]

    def _all_gather(self, array: Any) -> Any:
        import mlx.core as mx
        import numpy as np

        try:
            gathered = mx.distributed.all_gather(mx.array(array), group=self._group)
            mx.eval(gathered)
        except RuntimeError as error:
            raise CommandError(f"lost contact with another rank: {error}") from error
        return np.array(gathered)
