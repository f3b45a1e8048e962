"""The branches that a row holds after its trunk, a slot for each node."""

from ..tokens.vocabulary import shared_length


class Tree:
    """Node `i` is in slot `trunk + i`. The parent of a first token is the trunk's last slot."""

    def __init__(self, trunk_len: int) -> None:
        self.parents: list[int] = []
        self._trunk_len = trunk_len
        self._children: dict[tuple[int, int], int] = {}  # (parent's slot, token) -> slot
        # Neighbouring branches share most of their way, so the last one's is remembered.
        self._followed: tuple[int, ...] = ()
        self._trail = [trunk_len - 1]

    def __len__(self) -> int:
        return len(self.parents)

    def follow(self, branch: tuple[int, ...]) -> tuple[int, int]:
        """How many tokens of `branch` the tree has, and the slot of the last of them."""
        trail = self._trail
        del trail[shared_length(self._followed, branch) + 1 :]
        self._followed = branch
        for token in branch[len(trail) - 1 :]:
            if (slot := self._children.get((trail[-1], token))) is None:
                break
            trail.append(slot)
        return len(trail) - 1, trail[-1]

    def add(self, parent: int, token: int) -> int:
        """The new node's slot. If it has a twin, branches go on from that one."""
        slot = self._trunk_len + len(self)
        self.parents.append(parent)
        self._children.setdefault((parent, token), slot)
        return slot

    def cut(self, end: int) -> None:
        """Forget the slots from `end` on."""
        del self.parents[end - self._trunk_len :]
        self._children = {edge: slot for edge, slot in self._children.items() if slot < end}
        self._trail = [slot for slot in self._trail if slot < end]
