"""The shortest way from the middle of a text to a valid end, found without the model."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from .constraint import State
from .walks import after, next_bytes

LONGEST_ENDING = 1024  # bytes
_BEAM = 4
# Among equally short endings the first found wins, so plain filler goes first.
_PREFERRED = [*b'"0123456789abcdefghijklmnopqrstuvwxyz}]),:', *range(32, 256), *range(32)]
_PREFERENCE = {byte: rank for rank, byte in enumerate(dict.fromkeys(_PREFERRED))}
# An escape or a wide character takes up to this many bytes to get as far as one plain byte.
_DETOUR = 8


class _Path(NamedTuple):
    data: bytes
    state: State
    # States cannot be compared, so what they allow next stands in for them.
    outlook: bytes
    visits: Counter[bytes]
    detours: int


def shortest_ending(state: State, rejected: Collection[bytes] = ()) -> bytes | None:
    """The shortest ending that a narrow beam finds. After `rejected` ones, the filler varies.

    The beam prefers the outlooks that a path has met least, which leads out of loops and still
    lets it count up to a `minLength`.
    """
    if state.accepting() and b"" not in rejected:
        return b""
    moves = _Moves(random.Random(len(rejected)) if rejected else None)
    best: bytes | None = None
    beam = [_Path(b"", state, state.mask(), Counter(), 0)]
    while beam:
        reached: dict[bytes, tuple[int, _Path]] = {}
        for child in (child for path in beam for child in moves.children(path)):
            if len(child.data) > (LONGEST_ENDING if best is None else len(best) - 1):
                continue
            cost = child.visits[child.outlook] + _DETOUR * child.detours
            if child.state.accepting() and child.data not in rejected:
                best = child.data
            elif child.outlook not in reached or cost < reached[child.outlook][0]:
                reached[child.outlook] = cost, child
        cheapest = [path for _, path in sorted(reached.values(), key=lambda entry: entry[0])]
        # The many outlooks inside escapes must not crowd out a path that is counting up.
        plainest = sorted(cheapest, key=lambda path: path.detours)
        kept = {path.outlook: path for path in cheapest[:_BEAM] + plainest[:_BEAM]}
        beam = [path._replace(visits=path.visits + Counter([seen])) for seen, path in kept.items()]
    return best


class _Moves:
    """Bytes that led to one outlook are taken to do so again, so one of each kind is tried."""

    def __init__(self, chance: random.Random | None) -> None:
        self._chance = chance
        self._kinds: dict[bytes, list[list[bytes]]] = {}

    def children(self, path: _Path) -> Iterator[_Path]:
        shortcuts = []
        if path.outlook not in self._kinds:
            kinds = defaultdict(list)
            for byte in sorted(next_bytes(path.state), key=_PREFERENCE.__getitem__):
                if child := _extend(path, bytes([byte])):
                    kinds[child.outlook].append(bytes([byte]))
            self._kinds[path.outlook] = list(kinds.values())
        if path.visits[path.outlook] <= 1:
            # Inside `.*END`, neither E nor N changes the outlook.
            shortcuts = path.state.shortcuts()
        moves = [kind[0] for kind in self._kinds[path.outlook]]
        if self._chance:
            moves = [self._chance.choice(kind) for kind in self._kinds[path.outlook]]
            self._chance.shuffle(moves)
        return filter(None, (_extend(path, move) for move in moves + shortcuts))


def _extend(path: _Path, move: bytes) -> _Path | None:
    state = path.state.fork()
    if not all(map(state.advance, move)):
        return None
    forced = state.forced_bytes()
    state = after(state, forced) if forced else state
    detours = path.detours + (move[0] == ord("\\") or move[0] >= 0xC0)
    return _Path(path.data + move + forced, state, state.mask() + forced, path.visits, detours)
