"""The processes that share a job: one, or those that `mlx.launch` started. Each has a rank."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from ..errors import CommandError

T = TypeVar("T")

# Rows that a process finishes between two exchanges. A kill loses at most these.
_ROUND = 16


def is_launched() -> bool:
    if "MLX_RANK" not in os.environ:
        return "OMPI_COMM_WORLD_RANK" in os.environ
    hosts = os.environ.get("MLX_HOSTFILE")  # For a ring of one, the launcher leaves it empty.
    return hosts is None or bool(Path(hosts).read_text().strip())


class ProcessGroup:
    def __init__(self) -> None:
        self.rank, self.size = 0, 1
        if is_launched():
            import mlx.core as mx

            try:
                # Strict, or processes that cannot meet would each do the whole job alone.
                self._group = mx.distributed.init(strict=True)
            except RuntimeError as error:
                raise CommandError(f"cannot reach the other ranks: {error}") from error
            self.rank, self.size = self._group.rank(), self._group.size()
        self.leads = self.rank == 0

    def owns(self, row: int) -> bool:
        return row % self.size == self.rank

    def in_order(self, rows: Iterable[int], own: Iterator[T]) -> Iterator[tuple[int, T]]:
        """Each of `rows` with its JSON data, given the data of those that this process owns."""
        remaining = iter(rows)
        while turn := list(itertools.islice(remaining, _ROUND * self.size if self.size > 1 else 1)):
            mine = list(itertools.islice(own, sum(map(self.owns, turn))))
            parts = [iter(part) for part in self.gather(mine)]
            for row in turn:
                yield row, next(parts[row % self.size])

    def from_leader(self, value: object) -> Any:
        return self.gather(value if self.leads else None)[0]

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, which is JSON data, in rank order. All of them must call it."""
        if self.size == 1:
            return [value]
        import mlx.core as mx

        data = json.dumps(value).encode()
        try:
            sizes = mx.distributed.all_gather(mx.array([len(data)]), group=self._group)
            padded = mx.array(memoryview(data.ljust(int(sizes.max()))))  # type: ignore[arg-type]
            gathered = mx.distributed.all_gather(padded[None], group=self._group)
            mx.eval(gathered)
        except RuntimeError as error:
            raise CommandError(f"lost contact with another rank: {error}") from error
        return [json.loads(bytes(part)) for part in gathered]
