"""An `interegular` FSM, which reads characters, as an automaton that reads UTF-8."""

from collections.abc import Hashable

from interegular.fsm import FSM, State, TransitionKey, anything_else

from ... import limits
from ...errors import ConstraintError
from .automaton import Automaton

_CONTINUATION = range(0x80, 0xC0)
# After these lead bytes the second byte is restricted: no overlong forms, surrogates or excess.
_SECOND = {
    0xE0: range(0xA0, 0xC0),
    0xED: range(0x80, 0xA0),
    0xF0: range(0x90, 0xC0),
    0xF4: range(0x80, 0x90),
}
_LEADS = (*range(0x80), *range(0xC2, 0xF5))


def automaton_from_fsm(fsm: FSM) -> Automaton:
    limits.FSM_STATES.check(len(fsm.states))
    named: dict[bytes, TransitionKey] = {}
    for symbol, key in fsm.alphabet.items():
        if symbol is anything_else:
            continue
        if not isinstance(symbol, str):
            raise ConstraintError(
                f"the FSM's symbol {symbol!r} is no character (pickling breaks anything_else)"
            )
        # Case-insensitive patterns add symbols such as "SS", which no character ever matches.
        if len(symbol) == 1 and not 0xD800 <= ord(symbol) < 0xE000:
            named[symbol.encode()] = key
    begun = {spelling[:size] for spelling in named for size in range(1, len(spelling))}
    other_key = fsm.alphabet[anything_else]
    # A state is between two characters, inside a named one, or skipping the rest of another.
    edges: dict[Hashable, dict[int, Hashable]] = {}

    def skip(allowed: range, left: int, target: Hashable) -> Hashable:
        """The state that reads the last `left` bytes of an unnamed character."""
        if not left:
            return ("between", target)
        node = ("skip", allowed, left, target)
        if node not in edges:
            edges[node] = dict.fromkeys(allowed, skip(_CONTINUATION, left - 1, target))
        return node

    def expand(state: State, prefix: bytes) -> dict[int, Hashable]:
        """The edges after `prefix`, the start of at least one named character."""
        targets = fsm.map.get(state, {})
        row: dict[int, Hashable] = {}
        for byte in _after(prefix) if prefix else _LEADS:
            spelling = prefix + bytes([byte])
            if spelling in named:
                if named[spelling] in targets:
                    row[byte] = ("between", targets[named[spelling]])
            elif spelling in begun:
                if inner := expand(state, spelling):
                    row[byte] = ("inside", state, spelling)
                    edges[row[byte]] = inner
            elif other_key in targets:
                left = _size(spelling[0]) - len(spelling)
                row[byte] = skip(_after(spelling), left, targets[other_key])
        return row

    for state in fsm.states:
        edges["between", state] = expand(state, b"")
        limits.FSM_BYTE_STATES.check(len(edges))
    return Automaton(edges, ("between", fsm.initial), {("between", s) for s in fsm.finals})


def _after(prefix: bytes) -> range:
    return _SECOND.get(prefix[0], _CONTINUATION) if len(prefix) == 1 else _CONTINUATION


def _size(lead: int) -> int:
    return 1 + (lead >= 0xC0) + (lead >= 0xE0) + (lead >= 0xF0)
