"""Exploring a language byte by byte, without the model: its strings, and its shortest way out."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ..errors import ConstraintError
from ..text.vocabulary import BYTES, Vocabulary, tokens_in
from .constraint import Source, State

LONGEST_ENDING = 1024  # bytes
_BEAM = 6
_LONGEST_LISTED = 256  # bytes
# Closers first, then plain filler: among equally short endings, the first found wins.
_PREFERRED = b'"}]),:0123456789abcdefghijklmnopqrstuvwxyz'
_PREFERENCE = {
    byte: rank for rank, byte in enumerate(dict.fromkeys([*_PREFERRED, *range(32, 256)]))
}


def state_after(source: Source, data: bytes) -> State:
    """The state over `BYTES` after `data`."""
    state = source.start(BYTES)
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
    pending = [(b"", state)]
    while pending:
        data, state = pending.pop()
        if is_whole and is_whole(data):
            found.append(data)
            continue
        if state.accepting():
            found.append(data)
        legal = next_bytes(state)
        if len(found) + len(pending) + len(legal) > most or len(data) > _LONGEST_LISTED:
            return None
        pending += [(data + bytes([byte]), after(state, bytes([byte]))) for byte in legal[::-1]]
    return found


class _Path(NamedTuple):
    data: bytes
    state: State
    visits: Counter[bytes]


def shortest_ending(state: State) -> bytes | None:
    """The shortest continuation to a valid text that a narrow beam finds.

    States cannot be compared, so what they allow next stands in for them. The beam prefers what
    a path has met least, which leads out of loops and still lets it count up to a `minLength`.
    """
    if state.accepting():
        return b""
    best: bytes | None = None
    beam = [_Path(b"", state, Counter())]
    while beam:
        reached: dict[bytes, tuple[int, _Path, bytes, State]] = {}
        for path in beam:
            for byte in sorted(next_bytes(path.state), key=lambda b: _PREFERENCE.get(b, 256)):
                child = after(path.state, bytes([byte]))
                forced = child.forced_bytes()
                data = path.data + bytes([byte]) + forced
                if len(data) > (LONGEST_ENDING if best is None else len(best) - 1):
                    continue
                child = after(child, forced) if forced else child
                if child.accepting():
                    best = data
                    continue
                outlook = child.mask() + forced
                if outlook not in reached or path.visits[outlook] < reached[outlook][0]:
                    reached[outlook] = (path.visits[outlook], path, data, child)
        beam = [
            _Path(data, child, path.visits + Counter([outlook]))
            for outlook, (_, path, data, child) in sorted(reached.items(), key=lambda e: e[1][0])
        ][:_BEAM]
    return best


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
