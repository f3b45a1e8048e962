"""Exploring a language byte by byte, without the model."""

from collections import deque
from collections.abc import Callable

from ..errors import ConstraintError
from ..tokens.vocabulary import BYTES, Vocabulary, tokens_in
from .constraint import Grammar, State

_LONGEST_LISTED = 256  # bytes


def state_after(grammar: Grammar, data: bytes) -> State:
    """The state over `BYTES` after `data`."""
    state = grammar.start(BYTES)
    if not all(map(state.advance, data)):
        raise ConstraintError(f"{data[-40:]!r} is not the start of a valid output")
    return state


def next_bytes(state: State) -> list[int]:
    return [byte for byte in tokens_in(state.mask()) if byte < 256]


def after(state: State, data: bytes) -> State:
    fork = state.fork()
    for byte in data:
        fork.advance(byte)
    return fork


def list_strings(
    state: State, most: int, is_whole: Callable[[bytes], bool] | None = None
) -> list[bytes] | None:
    """Every continuation up to the language's end, or until `is_whole`. None if over `most`."""
    found: list[bytes] = []
    # Each beginning leads to a string of its own, so breadth first sees soonest that there are too
    # many. A state is forked only when its turn comes: forks grow dearer with the text behind them.
    # The last of the beginnings that go on from a state needs no fork at all.
    pending = deque([(b"", state, False)])
    while pending:
        data, state, is_last = pending.popleft()
        if is_whole and is_whole(data):
            found.append(data)
            continue
        if is_last:
            state.advance(data[-1])
        else:
            state = after(state, data[-1:])
        if state.accepting():
            found.append(data)
        legal = next_bytes(state)
        pending += [(data + bytes([byte]), state, byte == legal[-1]) for byte in legal]
        if len(found) + len(pending) > most or len(data) > _LONGEST_LISTED:
            return None
    return sorted(found)


def spell(state: State, vocabulary: Vocabulary, data: bytes) -> list[int]:
    """Tokens for `data` that the masks from `state` on allow: canonical, unless one is forced.

    A forced token may reach past `data`. They fall short if the vocabulary lacks a byte.
    """
    state, tokens = state.fork(), []
    while data:
        forced = state.forced_token()
        upcoming = vocabulary.encode(data) if forced is None else [forced]
        if not upcoming or not state.advance(upcoming[0]):
            break
        tokens.append(upcoming[0])
        data = data[len(vocabulary.spellings[upcoming[0]]) :]
    return tokens
