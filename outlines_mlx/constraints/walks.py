"""Exploring a language byte by byte, without the model: its strings, and its shortest way out."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ..errors import ConstraintError
from ..text.vocabulary import BYTES, Vocabulary, tokens_in
from .constraint import Source, State

LONGEST_ENDING = 1024  # bytes
_BEAM = 4
_LONGEST_LISTED = 256  # bytes
# Among equally short endings the first found wins, so plain filler goes first.
_PREFERRED = [*b'"0123456789abcdefghijklmnopqrstuvwxyz}]),:', *range(32, 256), *range(32)]
_PREFERENCE = {byte: rank for rank, byte in enumerate(dict.fromkeys(_PREFERRED))}
# An escape or a wide character takes up to this many bytes to get as far as one plain byte.
_DETOUR = 8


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
    detours: int


def shortest_ending(state: State) -> bytes | None:
    """The shortest continuation to a valid text that a narrow beam finds.

    States cannot be compared, so their outlook (what they allow next) stands in for them. The beam
    prefers the outlooks that a path has met least, which leads out of loops and still lets it
    count up to a `minLength`.
    """
    if state.accepting():
        return b""
    best: bytes | None = None
    beam = [_Path(b"", state, Counter(), 0)]
    while beam:
        reached: dict[bytes, tuple[int, _Path]] = {}
        for path in beam:
            for byte in sorted(next_bytes(path.state), key=_PREFERENCE.__getitem__):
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
                detours = path.detours + (byte == ord("\\") or byte >= 0xC0)
                cost = path.visits[outlook] + _DETOUR * detours
                if outlook not in reached or cost < reached[outlook][0]:
                    reached[outlook] = cost, _Path(data, child, path.visits, detours)
        cheapest = sorted(reached, key=lambda outlook: reached[outlook][0])
        # The many outlooks inside escapes must not crowd out a path that is counting up.
        plainest = sorted(cheapest, key=lambda outlook: reached[outlook][1].detours)
        kept = {outlook: reached[outlook][1] for outlook in cheapest[:_BEAM] + plainest[:_BEAM]}
        beam = [path._replace(visits=path.visits + Counter([seen])) for seen, path in kept.items()]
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
