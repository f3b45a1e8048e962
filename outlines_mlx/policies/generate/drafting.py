"""Growing a draft, guess by guess, for as long as a longer one may pay."""

from collections.abc import Sequence

from ...engine.protocol import MIN_SPEEDUP, DraftBudget, Drafting, DraftToken, LogitsQuery
from .drafters import Drafter, Guess, Prefix

_NEGLIGIBLE = 0.02  # chance


class DraftBuilder:
    """`drafters` are asked in their order, so the cheapest comes first."""

    def __init__(self, drafters: Sequence[Drafter], budget: DraftBudget) -> None:
        self.tokens: list[DraftToken] = []
        # By position, also those that are not verified: the output shows how good they were.
        self.guesses: dict[int, list[Guess]] = {}
        self._drafters, self._budget = drafters, budget
        self._chance = 1.0  # That all the tokens are right.
        self._spent = 0.0
        # For each length that the draft could be cut to, what it would save.
        self._saved = {0: 0.0}

    def guess(self, prefix: Prefix) -> Drafting[Guess | None]:
        """The likeliest guess of the drafters that are worth asking."""
        guesses: list[Guess] = []
        for drafter in self._drafters:
            if any(each.chance >= drafter.hit_rate.chance for each in guesses):
                continue
            if self._may_pay(drafter):
                self._spent += drafter.seconds
                guesses += filter(None, [(yield from drafter.guess(prefix))])
            elif not self.tokens:
                drafter.hit_rate.rest()
        self.guesses[prefix.query.at] = guesses
        return max(guesses, key=lambda each: each.chance, default=None)

    def add(self, guess: Guess, forced: list[int], queries: list[LogitsQuery]) -> None:
        """If `guess` is right, that saves the pass which would feed it and the tokens it forces."""
        self._chance *= guess.chance
        saving = self._chance * self._budget.stepping(len(queries))
        saved = self._saved[len(self.tokens)] + saving
        for token, query in zip([guess.token, *forced], queries, strict=True):
            self.tokens.append(DraftToken(token, query, saving if query.sampling else 0))
        self._saved[len(self.tokens)] = saved

    def _may_pay(self, drafter: Drafter) -> bool:
        """Whether any number of its guesses would make the draft better than it is."""
        budget = self._budget
        if budget.guesses is not None:
            return len(self._saved) <= budget.guesses
        best = max(self._speedup(length, saved, 0) for length, saved in self._saved.items())
        if not self.tokens:
            best *= MIN_SPEEDUP
        chance, saved = self._chance, self._saved[len(self.tokens)]
        for more in range(1, budget.max_tokens - len(self.tokens) + 1):
            if (chance := chance * drafter.hit_rate.chance) < _NEGLIGIBLE:
                break
            saved += chance * budget.stepping(1)
            if self._speedup(len(self.tokens) + more, saved, more * drafter.seconds) > best:
                return True
        return False

    def _speedup(self, length: int, saved: float, guessing: float) -> float:
        verifying = self._budget.verifying
        return (verifying(0) + saved) / (verifying(length) + self._spent + guessing)
