"""Which fast paths give the right numbers on a network. Each is tried once, on a few tokens.

Some architectures batch wrongly without an error, so nothing is assumed from their code.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from .caches import Cache, NativeCache, SlotCache, arrays_in, size_in_bytes
from .layout import Lane, Layout
from .network import Network

# The mean error allowed in a logit, in standard deviations of the logits.
_TOLERANCES = {mx.bfloat16: 0.06, mx.float16: 0.01}
_FLOAT32_TOLERANCE = 5e-4
# Half precision would hide a position that is off by one, so rows and branches are set this far
# apart. The slots between are padding, which costs nothing to compute.
_FAR = 48


@dataclass(frozen=True)
class FastPaths:
    """The fast paths that passed their check. Results are the same either way."""

    # The output layer runs only where its logits are read.
    skip_logits: bool = False
    # Many rows share a pass.
    batching: bool = False
    # A row can step back, as guessing and reusing part of a cached prefix need.
    rewinding: bool = False
    # Candidates are scored as a tree on one copy of the prompt's cache.
    tree: bool = False


@dataclass(frozen=True)
class Profile:
    paths: FastPaths
    empty_cache: Cache
    logit_width: int
    # A row's cache takes `row_bytes + token_bytes * length`.
    row_bytes: int
    token_bytes: int
    # Rows longer than this may not be able to step back all the way.
    rewind_limit: float


def examine(network: Network, vocabulary_size: int) -> Profile:
    a, b, c, d, e, f, g = (vocabulary_size * step // 17 for step in (5, 2, 7, 3, 8, 4, 6))
    native = NativeCache(network.module)

    def run(cache: Cache, lanes: list[Lane], wanted: list[int], skip: bool = False) -> mx.array:
        logits = network.forward(Layout(lanes), cache, wanted, skip).astype(mx.float32)
        mx.eval(logits, cache.arrays())
        return logits

    def plain(tokens: list[int], wanted: list[int], skip: bool = False) -> mx.array:
        return run(native.gather([(None, 0, 0)]), [Lane(0, tokens, len(tokens))], wanted, skip)

    first, second = plain([a, b, c, d, e], [0, 1, 2, 3, 4]), plain([a, b, f, g], [0, 1, 2, 3])
    dtypes = {array.dtype for array in arrays_in(network.module.parameters())}
    tolerance = max(_TOLERANCES.get(dtype, _FLOAT32_TOLERANCE) for dtype in {*dtypes, mx.float32})

    def agrees(compute: Callable[[], mx.array], *expected: mx.array) -> bool:
        with contextlib.suppress(Exception):  # An architecture that raises takes the plain path.
            got, want = compute(), mx.concatenate(list(expected))
            finite = mx.isfinite(want)
            errors = mx.where(got == want, 0, mx.abs(got - want)).mean(axis=-1)
            spread = mx.where(finite, mx.clip(want, -1e3, 1e3), 0).std(axis=-1)
            return got.shape == want.shape and bool((errors <= tolerance * spread).all())
        return False

    skip = network.can_skip_logits and agrees(lambda: plain([a, b], [1], True), first[1:2])
    slots = SlotCache.for_network(network.module)
    empty: Cache = slots or native
    stem = empty.gather([(None, 0, 0)])

    def one_row() -> mx.array:
        head = run(stem, [Lane(0, [a, b], 2)], [0, 1])
        cache = empty.gather([(stem, 0, 2)])
        return mx.concatenate([head, run(cache, [Lane(2, [c], 3)], [0])])

    def uneven_rows() -> mx.array:
        cache = empty.gather([(stem, 0, 2), (None, 0, 0)])
        head = run(cache, [Lane(2, [c], 3), Lane(0, [a, b], 2)], [0, 3], skip)
        cache = empty.gather([(cache, 1, 2), (cache, 0, 3), (cache, 0, _FAR)])
        lanes = [Lane(2, [f], 3), Lane(3, [d], 4), Lane(_FAR, [g], _FAR + 1)]
        return mx.concatenate([head, run(cache, lanes, [0, 1], skip)])

    def ignores_padding() -> bool:
        """A state that padding has run through may differ by less than the logits can show."""
        rows = [Lane(2, [c], 3), Lane(2, [d, e, f, g] * 4, 18)]
        alone, padded = empty.gather([(stem, 0, 2)]), empty.gather([(stem, 0, 2)] * 2)
        with contextlib.suppress(Exception):
            run(alone, rows[:1], [0], skip)
            run(padded, rows, [0], skip)
            states = (each.gather([(each, 0, 3)]).arrays() for each in (alone, padded))
            return all(
                mx.abs(got - want).mean() <= tolerance * mx.abs(want).mean()
                for want, got in zip(*states, strict=True)
            )
        return False

    def tree() -> mx.array:
        parents = [1] * (_FAR - 2) + [1, _FAR, _FAR + 1, 1, _FAR + 3]
        lane = Lane(_FAR, [c, d, e, f, g], 2, parents)
        return run(empty.gather([(stem, 0, _FAR)]), [lane], [2, 3, 4], skip)

    if not (slots and agrees(one_row, first[:3])):
        cache = native.gather([(None, 0, 0)])
        run(cache, [Lane(0, [a], 1)], [0])
        return Profile(FastPaths(skip), native, first.shape[1], size_in_bytes(cache), 0, 0)

    rewinding = not slots.is_recurrent
    # These take a token's slot for its position, but only thousands of tokens in, where no quick
    # check reaches: MiniMax's sparse attention, and Mistral's scaling of attention by position.
    is_sparse = network.has_setting("index_block_size")
    is_scaled = network.has_setting("llama_4_scaling_beta")
    may_branch = rewinding and network.can_place_tokens and not (is_sparse or is_scaled)
    batching = not is_sparse and agrees(uneven_rows, first[2:3], second[1:3], first[3:4])
    paths = FastPaths(
        skip,
        batching and (not slots.is_recurrent or ignores_padding()),
        rewinding,
        may_branch and agrees(tree, first[4:], second[2:]),
    )
    one, two = (size_in_bytes(empty.gather([(stem, 0, length)])) for length in (1, 2))
    limit = (slots.window() or mx.inf) if rewinding else 0
    return Profile(paths, empty, first.shape[1], 2 * one - two, two - one, limit)
