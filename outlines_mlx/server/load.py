"""What all open requests may hold together. One that would go past that gets a 429."""

import contextlib
import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import anyio
import anyio.to_thread

from ..pictures import MOST_PICTURES
from . import limits
from .errors import ApiError

Result = TypeVar("Result")
_MANY_SCORES = 200_000


@dataclass(eq=False)
class Allowance:
    most: int
    unit: str
    used: int = 0


class Load:
    """Only the event loop touches it."""

    def __init__(self, queue_size: int) -> None:
        self.choices = Allowance(queue_size, "choices")
        self.scores = Allowance(limits.QUEUED_SCORES, "log-probabilities")
        self.bytes = Allowance(limits.QUEUED_BYTES, "bytes of bodies")
        self.large_bytes = Allowance(limits.QUEUED_LARGE_BYTES, "bytes of large bodies")
        self.pictures = Allowance(limits.QUEUED_PICTURES, "pictures")
        # Work on a large body or reply takes hundreds of times its size, so these take turns.
        self.large_lane = anyio.CapacityLimiter(1)
        self._usual_thresholds = gc.get_threshold()
        self._is_collecting = True

    @contextlib.contextmanager
    def ticket(self) -> Iterator["Ticket"]:
        """Held from a request's first byte until its reply is sent, to bound all its work."""
        ticket = Ticket(self)
        try:
            yield ticket
        finally:
            for allowance, amount in ticket.held.items():
                allowance.used -= amount
            self.pace_collections()

    def pace_collections(self) -> None:
        """A full garbage collection stops every thread, for seconds if there are many scores.

        They hold no cycles, so it would find nothing there, and can wait.
        """
        is_collecting = self.scores.used < _MANY_SCORES
        if is_collecting != self._is_collecting:
            self._is_collecting = is_collecting
            young, middle, old = self._usual_thresholds
            gc.set_threshold(young, middle, old if is_collecting else 1000 * old)


class Ticket:
    """One request's share of the load."""

    def __init__(self, load: Load) -> None:
        self.held: dict[Allowance, int] = {}
        self._load = load

    @property
    def has_large_reply(self) -> bool:
        return self.held.get(self._load.scores, 0) > limits.LARGE_REPLY_SCORES

    def hold_body(self, size: int) -> None:
        if size > limits.LARGE_BODY_BYTES:
            # Any more is the data of pictures, which is not tokenised.
            self._hold(self._load.large_bytes, min(size, limits.BODY_BYTES))
        self._hold(self._load.bytes, size)

    def hold_choices(self, count: int) -> None:
        self._hold(self._load.choices, count)

    def hold_pictures(self, count: int) -> None:
        # More than a prompt may have are refused for that, and not for the queue.
        self._hold(self._load.pictures, min(count, MOST_PICTURES))

    def hold_scores(self, count: int) -> None:
        self._hold(self._load.scores, count)
        self._load.pace_collections()

    async def prepare(self, work: Callable[[], Result]) -> Result:
        """Do `work` on the body, off the event loop."""
        is_large = self._load.large_bytes in self.held or self._load.pictures in self.held
        return await self._run(work, is_large)

    async def present(self, work: Callable[[], Result]) -> Result:
        """Do `work` on the reply, off the event loop."""
        return await self._run(work, self.has_large_reply)

    async def _run(self, work: Callable[[], Result], is_large: bool) -> Result:
        lane = self._load.large_lane if is_large else None
        return await anyio.to_thread.run_sync(work, limiter=lane)

    def _hold(self, allowance: Allowance, amount: int) -> None:
        """Raise this request's share to `amount`."""
        held = self.held.get(allowance, 0)
        if (others := allowance.used - held) + amount > allowance.most:
            raise ApiError(
                f"the queue holds {others:,} {allowance.unit} of {allowance.most:,}, "
                f"and has no room for {amount:,} more; try again shortly",
                status=429,
                code="queue_full",
                headers={"Retry-After": "1"},
            )
        if amount > held:
            self.held[allowance] = amount
            allowance.used += amount - held
