"""Which fast paths give the right numbers on a network. Each is tried once, on a few tokens.

Some architectures batch wrongly without an error, so nothing is assumed from their code.
"""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from .kv.caches import (
    Cache,
    CacheSlice,
    NativeCache,
    SharedPrefix,
    SlotCache,
    arrays_in,
    size_in_bytes,
)
from .kv.tape import Tape
from .layout import Layout, RowInput
from .network import Network

# The mean error allowed in a logit, in standard deviations of the logits. Between the least and
# the most, it is a multiple of the rounding that is measured on the device.
_TOLERANCES = {mx.float32: (5e-4, 0.05), mx.float16: (0.01, 0.2), mx.bfloat16: (0.06, 0.25)}
_TIMES_ROUNDING = 4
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


@dataclass(frozen=True)
class Profile:
    paths: FastPaths
    empty_cache: Cache
    logit_width: int
    has_float32_head: bool
    # A row's cache takes `state_bytes + slot_bytes * length`.
    state_bytes: int
    slot_bytes: int
    # Rows longer than this may not be able to rewind further than a draft.
    rewind_limit: float
    # The `logit_error` that rounding alone may cause, on this network and device.
    tolerance: float
    # Rows can attend to one copy of a prefix.
    shares_prefixes: bool = False


def examine(network: Network, vocabulary_size: int) -> Profile:
    checks = _Checks(network, vocabulary_size)
    width = checks.first.shape[1]
    tolerance = checks.tolerance
    skip = checks.skip = network.can_skip_logits and checks.passes("skip_logits", checks.skipping)
    float32_head = network.find_heads(width) and checks.passes("", checks.float32_head)
    slots = SlotCache.for_network(network.module)
    if not (slots and checks.passes("", lambda: checks.one_row(slots))):
        size = size_in_bytes(checks.native_after_one_token())
        profile = Profile(
            FastPaths(skip), checks.native, width, float32_head, size, 0, 0, tolerance
        )
        return _reported(profile, network, checks.failed)

    recurrent = slots.is_recurrent
    # These take a token's slot for its position, but only thousands of tokens in, where no quick
    # check reaches: MiniMax's sparse attention, and Mistral's scaling of attention by position.
    is_sparse = network.has_setting("index_block_size")
    is_scaled = network.has_setting("llama_4_scaling_beta")
    may_branch = not recurrent and network.can_place_tokens and not (is_sparse or is_scaled)
    batching = not is_sparse and checks.passes("batching", checks.uneven_rows)
    paths = FastPaths(
        skip,
        batching and (not recurrent or checks.passes("batching", checks.padded_state)),
        not recurrent or checks.passes("", checks.stepping_back),
        may_branch and checks.passes("tree", checks.tree),
    )
    one, two = (size_in_bytes(checks.copies_of_prefix(length)) for length in (1, 2))
    limit = 0 if recurrent else slots.window or mx.inf
    shares = paths.batching and two > one and checks.passes("", checks.shared_prefix)
    profile = Profile(
        paths, slots, width, float32_head, 2 * one - two, two - one, limit, tolerance, shares
    )
    return _reported(profile, network, checks.failed)


def _reported(profile: Profile, network: Network, failed: set[str]) -> Profile:
    """Log the paths that are off: as a warning, unless the kind of network has no use for them."""
    if off := [name for name in _IF_OFF if not getattr(profile.paths, name)]:
        logging.getLogger("outlines_mlx").log(
            logging.WARNING if failed.union(["batching"]).intersection(off) else logging.INFO,
            "outlines_mlx: results are unaffected, but on %s these fast paths are off: %s.",
            type(network.module).__module__.rpartition(".")[2],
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
        return self._prefix.gather([CacheSlice(self._prefix, 0, length) for length in lengths])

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
        self._empty, self._prefix = empty, empty.gather([CacheSlice()])
        head = self._run(self._prefix, [RowInput(0, [a, b], 2)], [0, 1])
        self._three = self.copies_of_prefix(2)
        tail = self._run(self._three, [RowInput(2, [c], 3)], [0])
        return logit_error(mx.concatenate([head, tail]), self.first[:3])

    def uneven_rows(self) -> float:
        a, b, c, d, _, f, g = self._tokens
        cache = self._empty.gather([CacheSlice(self._prefix, 0, 2), CacheSlice()])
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

    def shared_prefix(self) -> float:
        a, b, c, d, _, f, g = self._tokens
        prefix = SharedPrefix(self._prefix, [a, b])
        cache = self._empty.gather([CacheSlice(self._prefix, 0, 2)] * 2, 0, prefix)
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
        self._run(cache, rows, [0], tape=tape)
        cache.put_states([0], tape.states(0, 1))
        return self._state_error(cache)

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
    """The mean error of the worst row of logits, in standard deviations of that row."""
    if got.shape != want.shape:
        return mx.inf
    errors = mx.where(got == want, 0, mx.abs(got - want)).mean(axis=-1)
    spread = mx.where(mx.isfinite(want), mx.clip(want, -1e3, 1e3), 0).std(axis=-1)
    return float((errors / (spread + 1e-30)).max())
