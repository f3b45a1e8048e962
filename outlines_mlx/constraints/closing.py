"""The shortest way from the middle of a text to a valid end, found without the model.

A mask does not show which of an object's keys are required, and an ending should make up no others.
So JSON is closed under a twin of its grammar, in which a required key also admits the byte `HINT`.
The search takes each hint that it is offered, and leaves it out of the ending.
"""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from .backends.llguidance.matcher import LLGrammar
from .constraint import Grammar, State
from .walks import after, next_bytes, state_after

HINT = b"\x01"  # JSON never holds this byte.

LONGEST_ENDING = 1024  # bytes
_BEAM = 4
# Among equally short endings the first found wins, so plain filler goes first.
_PREFERRED = [*b'"0123456789abcdefghijklmnopqrstuvwxyz}]),:', *range(32, 256), *range(32)]
_PREFERENCE = {byte: rank for rank, byte in enumerate(dict.fromkeys(_PREFERRED))}
# An escape or a wide character takes up to this many bytes to get as far as one plain byte.
_DETOUR = 8
_STRING = re.compile(rb'"(?:[^"\\]|\\.)*("?)', re.DOTALL)


class _Hypothesis(NamedTuple):
    """The start of an ending. `detours` counts its escapes and wide characters."""

    data: bytes
    state: State
    # States cannot be compared, so their mask and forced bytes stand in for them.
    signature: bytes
    visits: Counter[bytes]
    detours: int


def shortest_ending(grammar: Grammar, written: bytes, rejected: Collection[bytes]) -> bytes | None:
    """The shortest ending that a narrow beam finds. After `rejected` ones, the filler varies.

    The beam prefers the states that a path has met least often, which leads out of loops and
    still lets it count up to a `minLength`.
    """
    hinted = grammar.hinted if isinstance(grammar, LLGrammar) else None
    state = state_after(hinted or grammar, written)
    if state.accepting() and b"" not in rejected:
        return b""
    rng = random.Random(len(rejected)) if rejected else None
    successors = _Successors(rng, _open_string(written) if hinted else None)
    best: bytes | None = None
    beam = [_Hypothesis(b"", state, state.mask(), Counter(), 0)]
    while beam:
        reached: dict[bytes, tuple[int, _Hypothesis]] = {}
        for child in (child for path in beam for child in successors.children(path)):
            if len(child.data) > (LONGEST_ENDING if best is None else len(best) - 1):
                continue
            cost = child.visits[child.signature] + _DETOUR * child.detours
            if child.state.accepting() and child.data not in rejected:
                best = child.data
            elif child.signature not in reached or cost < reached[child.signature][0]:
                reached[child.signature] = cost, child
        cheapest = [path for _, path in sorted(reached.values(), key=lambda entry: entry[0])]
        # The many signatures inside escapes must not crowd out a path that is counting up.
        plainest = sorted(cheapest, key=lambda path: path.detours)
        kept = {path.signature: path for path in cheapest[:_BEAM] + plainest[:_BEAM]}
        beam = [path._replace(visits=path.visits + Counter([seen])) for seen, path in kept.items()]
    return best


class _Successors:
    """Groups the bytes that lead to like states, and tries one byte of each group.

    `lead` is None unless the text is JSON. Then it is the string that was cut off, if any.
    """

    def __init__(self, rng: random.Random | None, lead: bytes | None) -> None:
        self._rng = rng
        self._lead = lead
        self._groups: dict[bytes, list[list[bytes]]] = {}

    def children(self, path: _Hypothesis) -> list[_Hypothesis]:
        for step in self._dominant_bytes(path):
            if child := _extend(path, bytes([step]), is_hint=step == ord(HINT)):
                return [child]
        if path.signature not in self._groups:
            groups = defaultdict(list)
            for byte in sorted(next_bytes(path.state), key=_PREFERENCE.__getitem__):
                if child := _extend(path, bytes([byte])):
                    groups[child.signature].append(bytes([byte]))
            self._groups[path.signature] = list(groups.values())
        # Inside `.*END`, neither E nor N changes the signature.
        shortcuts = path.state.shortcuts() if path.visits[path.signature] <= 1 else []
        steps = [group[0] for group in self._groups[path.signature]]
        if self._rng:
            steps = [self._rng.choice(group) for group in self._groups[path.signature]]
            self._rng.shuffle(steps)
        children = [child for step in steps + shortcuts if (child := _extend(path, step))]
        if self._lead is None or self._rng:
            return children
        # A path that lingers in a string would keep sending rivals after the one that has left it.
        onward = [
            c for c in children if c.signature != path.signature and c.detours == path.detours
        ]
        return onward or children

    def _dominant_bytes(self, path: _Hypothesis) -> bytes:
        """The first of these bytes that is legal leaves no other worth trying."""
        if self._lead is None:
            return b""
        if self._rng:  # The shortest filler has been rejected.
            return HINT
        return HINT + (b'"' if _open_string(self._lead + path.data) else b"}],")


def _open_string(json_text: bytes) -> bytes:
    """The string in which `json_text` stops, from its quote on. Empty if it stops outside one."""
    unclosed = (each for each in _STRING.finditer(json_text) if not each[1])
    return next((json_text[each.start() :] for each in unclosed), b"")


def _extend(path: _Hypothesis, step: bytes, is_hint: bool = False) -> _Hypothesis | None:
    state = path.state.fork()
    if not all(map(state.advance, step)):
        return None
    if len(forced := state.forced_bytes()) > LONGEST_ENDING:
        return None
    state = after(state, forced) if forced else state
    detours = path.detours + (step[0] == ord("\\") or step[0] >= 0xC0)
    data = path.data + (b"" if is_hint else step) + forced
    return _Hypothesis(data, state, state.mask() + forced, path.visits, detours)
