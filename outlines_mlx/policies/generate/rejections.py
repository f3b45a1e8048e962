"""Steering later attempts away from outputs that failed a check."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Step(NamedTuple):
    """One decision of an attempt: a token, or an option of a ranked field."""

    choice: Hashable
    probability: float
    option_count: int
    # How many tokens had been written before it.
    at: int


@dataclass
class _Node:
    probability: float = 1.0
    # The share of the outputs below this node, by probability, that has not been rejected.
    left: float = 1.0
    children: dict[Hashable, _Node] = field(default_factory=dict)


class Rejections:
    """Sampling without replacement: a rejected output's probability is taken out of every
    decision on its path, so a later attempt leaves the path where the most probability is left.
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
            nodes.append(nodes[-1].children.setdefault(step.choice, _Node(step.probability)))
        nodes[-1].left = 0.0
        for node, step in zip(nodes[-2::-1], steps[::-1], strict=True):
            children = node.children.values()
            if sum(child.left == 0 for child in children) >= step.option_count:
                node.left = 0.0
            else:  # Something is left, even if it is less than rounding.
                taken = sum(child.probability * (1 - child.left) for child in children)
                node.left = max(1 - taken, 1e-9)

    def bias(self, steps: Sequence[Step]) -> dict[Any, float]:
        """What to add to the log-probabilities of the options of the decision after `steps`."""
        node = self._root
        for step in steps:
            if step.choice not in node.children:
                return {}
            node = node.children[step.choice]
        return {
            choice: math.log(child.left) if child.left else -math.inf
            for choice, child in node.children.items()
        }
