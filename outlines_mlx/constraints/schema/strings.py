"""JSON strings as Lark terminals."""

import math

from ..backends.llguidance.matcher import try_out
from . import patterns
from .cases import Case, listed_in
from .formats import FORMATS
from .negation import ORIGIN

# llguidance counts repetitions in 32 bits. No context holds that many characters or items.
MOST_REPEATS = 10**9


class Strings:
    """The strings of a case. `terminal` is None if there are none, and overlooks `unmasked`."""

    def __init__(self, case: Case) -> None:
        self.unmasked: set[str] = set()
        self.patterns: list[str] = []
        factors: dict[str, str] = {}  # Each with the keyword that it stands for.
        excluded = []
        for part in case.parts:
            for rule, sign in ((part, ""), (part.get("not", {}), "~")):
                for key in ("pattern", "format"):
                    if key not in rule:
                        continue
                    pattern = FORMATS[rule[key]] if key == "format" else rule[key]
                    origin = part[ORIGIN] if sign else key
                    if lark := patterns.terminal(pattern):
                        factors[sign + lark] = origin
                        self.patterns += [] if sign else [pattern]
                    else:
                        self.unmasked.add(origin)
            excluded += [each for each in listed_in(part.get("not", {})) if isinstance(each, str)]

        least, most = case.size("Length")
        self.terminal = None
        if least > min(most, MOST_REPEATS):
            return
        lark = _conjoin(list(factors), least, most, excluded)
        # A few names cannot use up the strings of an open length.
        is_certain = not factors and (most == math.inf or not excluded)
        verdict = "fine" if is_certain else try_out(lark)
        if verdict == "too complex" and most < math.inf:
            self.unmasked.add("maxLength")
            verdict = try_out(lark := _conjoin(list(factors), least, math.inf, excluded))
        if verdict == "too complex":
            self.unmasked.update(factors.values())
            lark = _conjoin([], least, most, excluded)
        if verdict != "empty":
            self.terminal = lark


def _conjoin(factors: list[str], least: int, most: float, excluded: list[str]) -> str:
    if least or most < MOST_REPEATS or all(each.startswith("~") for each in factors):
        repeats = f"{{{least},{most if most < MOST_REPEATS else ''}}}"
        factors = [f'/"{patterns.CHARACTER}{repeats}"/', *factors]
    if excluded:
        factors = [*factors, f"~({' | '.join(map(patterns.literal, excluded))})"]
    return " & ".join(factors)
