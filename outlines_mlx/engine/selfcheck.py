"""Which fast paths give the right numbers on a network. Each is tried once, on a few tokens.

Some architectures batch wrongly without an error, so nothing is assumed from their code.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import mlx.core as mx

from ..errors import LoadError
from .kv.caches import (
    Cache,
    CacheSlice,
    NativeCache,
    RowSize,
    SharedPrefix,
    SlotCache,
    arrays_in,
    size_in_bytes,
)
from .kv.tape import Tape
from .layout import Layout, RowInput
from .network import Network
from .quantised import MIN_GROUP

# The mean error allowed in a logit, in standard deviations of the logits. Between the least and
# the most, it is a multiple of the rounding that is measured on the device.
_TOLERANCES = {mx.float32: (5e-4, 0.05), mx.float16: (0.01, 0.2), mx.bfloat16: (0.06, 0.25)}
_TIMES_ROUNDING = 4
_QUANTISED_TOLERANCE = 0.25
# Half precision would hide a position that is off by one, so rows and branches are set this far
# apart. The slots between are padding, which costs nothing to compute.
_FAR = 48
_SLOT_STEP = 16
_IF_OFF = {
    "skip_logits": "logits are computed for tokens that nobody reads",
    "batching": "rows run one at a time",
    "rewinding": "there is no speculation",
    "tree": "each candidate is a row of its own",
}


@dataclass(frozen=True)
class FastPaths:
    """The fast paths that passed their check. Results are the same either way."""

    # The output layer runs only where its logits are read.
    skip_logits: bool = False
    # Many rows share a pass.
    batching: bool = False
    # A row can take back the tokens of a draft.
    rewinding: bool = False
    # Candidates are scored as a tree on one copy of the prompt's cache.
    tree: bool = False


class Tail(NamedTuple):
    """Last layers without a cache of their own, which only run for tokens that are asked about."""

    after: int | None = None  # The last layer with a cache, counted from 1.
    share: float = 0  # Of the work for a position.


@dataclass(frozen=True)
class Profile:
    paths: FastPaths
    empty_cache: Cache
    logit_width: int
    has_float32_head: bool
    row_size: RowSize
    # The `logit_error` that rounding alone may cause, on this network and device.
    tolerance: float
    # Rows longer than this may not be able to rewind further than a draft.
    rewind_limit: float = 0
    # Rows can attend to one copy of a prefix.
    shares_prefixes: bool = False
    tail: Tail = field(default_factory=Tail)
    head_sizes: Set[int] = frozenset()

    @property
    def slot_bytes(self) -> int:
        """What one token takes in the KV cache, until a window forgets it."""
        return sum(self.row_size.slot_bytes.values())


def examine(network: Network, vocabulary_size: int, kv_bits: int | None = None) -> Profile:
    checks = _Checks(network, vocabulary_size)
    width = checks.first.shape[1]
    skip = checks.skip = network.can_skip_logits and checks.passes("skip_logits", checks.skipping)
    float32_head = network.find_heads(width) and checks.passes("", checks.float32_head)
    size = RowSize(size_in_bytes(checks.native_after_one_token()))
    profile = Profile(FastPaths(skip), checks.native, width, float32_head, size, checks.tolerance)
    slots = SlotCache.for_network(network.module)
    if slots and checks.passes("", lambda: checks.one_row(slots)):
        profile = _with_slots(profile, network, checks, slots)
    if kv_bits:
        profile = _quantised(profile, network, checks, kv_bits)
    return _reported(profile, network, checks.failed)


def _with_slots(profile: Profile, network: Network, checks: _Checks, slots: SlotCache) -> Profile:
    recurrent = slots.is_recurrent
    # These take a token's slot for its position, but only thousands of tokens in, where no quick
    # check reaches: MiniMax's sparse attention, and Mistral's scaling of attention by position.
    is_sparse = network.setting("index_block_size")
    is_scaled = network.setting("llama_4_scaling_beta")
    may_branch = not recurrent and network.can_place_tokens and not (is_sparse or is_scaled)
    batching = not is_sparse and checks.passes("batching", checks.uneven_rows)
    paths = FastPaths(
        profile.paths.skip_logits,
        batching and (not recurrent or checks.passes("batching", checks.padded_state)),
        not recurrent or checks.passes("", checks.stepping_back),
        may_branch and checks.passes("tree", checks.tree),
    )
    sizes = checks.prefix.head_sizes
    has_tail = 0 < slots.depth < network.depth and checks.passes("", checks.without_tail)
    return replace(
        profile,
        paths=paths,
        empty_cache=slots,
        row_size=checks.prefix.row_size(),
        rewind_limit=0 if recurrent else slots.window or mx.inf,
        shares_prefixes=paths.batching and bool(sizes) and checks.passes("", checks.shared_prefix),
        tail=Tail(slots.depth, network.share_after(slots.depth)) if has_tail else Tail(),
        head_sizes=sizes,
    )


def _quantised(profile: Profile, network: Network, checks: _Checks, bits: int) -> Profile:
    """The paths are tried in 8 bits: at 4, the loss could not be told from a wrong path."""

    def refusal(reason: str) -> LoadError:
        return LoadError(f"kv_bits cannot be used with {_name(network)}: {reason}")

    fine, empty = (SlotCache.for_network(network.module, each) for each in (8, bits))
    if not (fine and empty and isinstance(profile.empty_cache, SlotCache)):
        raise refusal("it keeps its cache in a way of its own")
    if not profile.head_sizes:
        raise refusal("it has recurrent states, but no keys and values")
    checks.tolerance = _QUANTISED_TOLERANCE
    if not checks.passes("", lambda: checks.one_row(fine)):
        raise refusal("its logits go wrong with a quantised cache")
    if not checks.prefix.is_quantised:
        sizes = " or ".join(map(str, sorted(profile.head_sizes)))
        raise refusal(f"its heads have the size {sizes}, and MLX quantises groups of {MIN_GROUP}")
    shares = profile.shares_prefixes and checks.passes("", checks.shared_prefix)
    checks.one_row(empty)
    size = checks.prefix.row_size()
    return replace(profile, empty_cache=empty, row_size=size, shares_prefixes=shares)


def _name(network: Network) -> str:
    return type(network.module).__module__.rpartition(".")[2]


def _reported(profile: Profile, network: Network, failed: set[str]) -> Profile:
    """Log the paths that are off: as a warning, unless the kind of network has no use for them."""
    if off := [name for name in _IF_OFF if not getattr(profile.paths, name)]:
        logging.getLogger("outlines_mlx").log(
            logging.WARNING if failed.union(["batching"]).intersection(off) else logging.INFO,
            "outlines_mlx: results are unaffected, but on %s these fast paths are off: %s.",
            _name(network),
            "; ".join(f"{name} ({_IF_OFF[name]})" for name in off),
        )
    return profile


class _Checks:
    """Each check returns the error of a fast path, against plain passes on mlx-lm's own cache."""

    def __init__(self, network: Network, vocabulary_size: int) -> None:
        self._network = network
        self.native = NativeCache(network.module)
        self._slot_step = getattr(network.module, "slot_step", None) or _SLOT_STEP
        self.skip = False
        self.failed: set[str] = set()
        self._tokens = [vocabulary_size * step // 17 for step in (5, 2, 7, 3, 8, 4, 6)]
        a, b, c, d, e, f, g = self._tokens
        self.first, self._second = self._plain([a, b, c, d, e]), self._plain([a, b, f, g])
        dtypes = {array.dtype for array in arrays_in(network.module.parameters())}
        least, most = max(_TOLERANCES.get(dtype, (0, 0)) for dtype in {*dtypes, mx.float32})
        self.tolerance = min(max(least, _TIMES_ROUNDING * self._rounding()), most)

    def passes(self, name: str, check: Callable[[], float]) -> bool:
        with contextlib.suppress(Exception):  # An architecture that raises takes the plain path.
            if check() <= self.tolerance:
                return True
        self.failed.add(name)
        return False

    def _rounding(self) -> float:
        """How far plain passes differ. A GPU rounds differently with the kernel for each shape."""
        a, b, c, d, e, f, g = self._tokens
        errors = [0.0]
        for tokens, want in ([a, b, c, d, e], self.first), ([a, b, f, g], self._second):
            with contextlib.suppress(Exception):
                errors.append(logit_error(self._plain(tokens * 4)[: len(tokens)], want))
                cache = self.native.gather([CacheSlice()])
                steps = [
                    self._run(cache, [RowInput(i, [t], i + 1)], [0]) for i, t in enumerate(tokens)
                ]
                errors.append(logit_error(mx.concatenate(steps), want))
        return max(errors)

    def _run(
        self,
        cache: Cache,
        rows: list[RowInput],
        wanted: list[int],
        *precise: int,
        tape: Tape | None = None,
    ) -> mx.array:
        layout = Layout(rows, slot_step=self._slot_step)
        logits = self._network.forward(layout, cache, wanted, self.skip, precise, {}, None, tape)
        logits = logits.astype(mx.float32)
        mx.eval(logits, cache.arrays())
        return logits

    def _plain(self, tokens: list[int], *precise: int) -> mx.array:
        row = RowInput(0, tokens, len(tokens))
        return self._run(self.native.gather([CacheSlice()]), [row], [*range(len(tokens))], *precise)

    def native_after_one_token(self) -> Cache:
        cache = self.native.gather([CacheSlice()])
        self._run(cache, [RowInput(0, self._tokens[:1], 1)], [0])
        return cache

    def copies_of_prefix(self, *lengths: int) -> SlotCache:
        """The prefix is the first two tokens. What a copy has beyond them is never attended to."""
        return self.prefix.gather([CacheSlice(self.prefix, 0, length) for length in lengths])

    def skipping(self) -> float:
        self.skip = True
        got = self._run(self.native.gather([CacheSlice()]), [RowInput(0, self._tokens[:2], 2)], [1])
        return logit_error(got, self.first[1:2])

    def float32_head(self) -> float:
        got = self._plain(self._tokens[:5], *self._tokens)
        tokens = mx.array(self._tokens)
        return max(logit_error(got, self.first), logit_error(got[:, tokens], self.first[:, tokens]))

    def one_row(self, empty: SlotCache) -> float:
        a, b, c, *_ = self._tokens
        self._empty, self.prefix = empty, empty.gather([CacheSlice()])
        head = self._run(self.prefix, [RowInput(0, [a, b], 2)], [0, 1])
        self._three = self.copies_of_prefix(2)
        tail = self._run(self._three, [RowInput(2, [c], 3)], [0])
        return logit_error(mx.concatenate([head, tail]), self.first[:3])

    def uneven_rows(self) -> float:
        a, b, c, d, _, f, g = self._tokens
        cache = self._empty.gather([CacheSlice(self.prefix, 0, 2), CacheSlice()])
        head = self._run(cache, [RowInput(2, [c], 3), RowInput(0, [a, b], 2)], [0, 3])
        # The last batch index is free, and is left out of the pass.
        slices = [
            CacheSlice(cache, 1, 2),
            CacheSlice(cache, 0, 3),
            CacheSlice(cache, 0, _FAR),
            CacheSlice(cache, 0, 3),
        ]
        rows = [RowInput(2, [f], 3), RowInput(3, [d], 4), RowInput(_FAR, [g], _FAR + 1)]
        tail = self._run(self._empty.gather(slices), rows, [0, 1])
        want = mx.concatenate([self.first[2:3], self._second[1:3], self.first[3:4]])
        return logit_error(mx.concatenate([head, tail]), want)

    def without_tail(self) -> float:
        a, b, c, *_ = self._tokens
        cache = self._empty.gather([CacheSlice()])
        self._network.forward(
            Layout([RowInput(0, [a, b], 2)]), cache, [], False, (), {}, cache.depth
        )
        if len(cache.arrays()) < len(self.prefix.arrays()):  # Earlier layers have no cache instead.
            return mx.inf
        return logit_error(self._run(cache, [RowInput(2, [c], 3)], [0]), self.first[2:3])

    def shared_prefix(self) -> float:
        a, b, c, d, _, f, g = self._tokens
        prefix = SharedPrefix(self.prefix, [a, b])
        cache = self._empty.gather([CacheSlice(self.prefix, 0, 2)] * 2, 0, prefix)
        head = self._run(cache, [RowInput(2, [c], 3), RowInput(2, [f, g], 4)], [0, 2, 3])
        tail = self._run(cache, [RowInput(3, [d], 4), RowInput(4, [d], 5)], [0])
        want = mx.concatenate([self.first[2:3], self._second[2:], self.first[3:4]])
        return logit_error(mx.concatenate([head, tail]), want)

    def padded_state(self) -> float:
        _, _, c, *rest = self._tokens
        cache = self.copies_of_prefix(2, 2)
        self._run(cache, [RowInput(2, [c], 3), RowInput(2, rest * 4, 18)], [0])
        return self._state_error(cache)

    def stepping_back(self) -> float:
        cache, rows = self.copies_of_prefix(2), [RowInput(2, self._tokens[2:], 7)]
        tape = Tape(Layout(rows))
        got = self._run(cache, rows, [0, 1, 2], tape=tape)
        cache.put_states([0], tape.states(0, 1))
        return max(logit_error(got, self.first[2:]), self._state_error(cache))

    def _state_error(self, cache: SlotCache) -> float:
        """Of its first row after three tokens. A state may be off by less than logits can show."""
        states = (each.gather([CacheSlice(each, 0, 3)]).arrays() for each in (self._three, cache))
        pairs = [[array.astype(mx.float32) for array in pair] for pair in zip(*states, strict=True)]
        errors = [mx.abs(got - want).mean() / (mx.abs(want).mean() + 1e-30) for want, got in pairs]
        return float(mx.stack(errors).max())

    def tree(self) -> float:
        parents = [1] * (_FAR - 2) + [1, _FAR, _FAR + 1, 1, _FAR + 3]
        row = RowInput(_FAR, self._tokens[2:], 2, parents)
        got = self._run(self.copies_of_prefix(_FAR), [row], [2, 3, 4])
        return logit_error(got, mx.concatenate([self.first[4:], self._second[2:]]))


def logit_error(got: mx.array, want: mx.array) -> float:
    """The mean error of the worst row of logits, in standard deviations of that row.

    A shift of a whole row changes no probability, and is most of what half precision does to it.
    """
    if got.shape != want.shape:
        return mx.inf
    differences = mx.where(got == want, 0, got - want)
    errors = mx.abs(differences - differences.mean(axis=-1, keepdims=True)).mean(axis=-1)
    spread = mx.where(mx.isfinite(want), mx.clip(want, -1e3, 1e3), 0).std(axis=-1)
    return float((errors / (spread + 1e-30)).max())
