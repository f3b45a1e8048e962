"""Steering later attempts away from outputs that failed a check."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Step(NamedTuple):
    token: int
    probability: float  # Among the legal tokens.
    legal_count: int


@dataclass
class _Node:
    probability: float = 1.0
    # The share of the outputs below this node, by probability, that has not been rejected.
    left: float = 1.0
    children: dict[int, _Node] = field(default_factory=dict)


class Rejections:
    """Sampling without replacement: a rejected output's probability is taken out of every token
    on its path, so a later attempt leaves the path where the most probability is left.
    """

    def __init__(self) -> None:
        self._root = _Node()

    @property
    def exhausted(self) -> bool:
        return self._root.left == 0

    def add(self, steps: Sequence[Step]) -> None:
        """Reject every output that starts with `steps`."""
        nodes = [self._root]
        for step in steps:
            nodes.append(nodes[-1].children.setdefault(step.token, _Node(step.probability)))
        nodes[-1].left = 0.0
        for node, step in zip(nodes[-2::-1], steps[::-1], strict=True):
            children = node.children.values()
            if sum(child.left == 0 for child in children) >= step.legal_count:
                node.left = 0.0
            else:  # Something is left, even if it is less than rounding.
                taken = sum(child.probability * (1 - child.left) for child in children)
                node.left = max(1 - taken, 1e-9)

    def bias(self, tokens: Sequence[int]) -> dict[int, float]:
        """What to add to the logits after `tokens`."""
        node = self._follow(tokens)
        return {token: _log(child.left) for token, child in node.children.items()} if node else {}

    def log_left(self, tokens: Sequence[int]) -> float:
        node = self._follow(tokens)
        return _log(node.left) if node else 0.0

    def _follow(self, tokens: Sequence[int]) -> _Node | None:
        node = self._root
        for token in tokens:
            if node.left == 0:
                break
            if token not in node.children:
                return None
            node = node.children[token]
        return node


def _log(share: float) -> float:
    return math.log(share) if share else -math.inf
