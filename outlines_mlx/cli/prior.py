"""A prior on disk: each choice's mean score, and what the scores were measured with."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .failures import CommandError, flag
from .small_files import read_json

VERSION = 1


@dataclass(frozen=True)
class Prior:
    scores: dict[str, float]
    made_with: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        stamp = {"version": VERSION, "type": "prior"}
        return {**stamp, "made_with": self.made_with, "scores": self.scores}

    @staticmethod
    def read(path: Path, choices: Sequence[str]) -> "Prior":
        """Read `to_dict()`, or the plain mapping that `Model.estimate_prior` returns."""
        if not path.exists():
            raise CommandError(f"--prior takes batch or a saved prior, and there is no file {path}")
        stored = read_json(path)
        scores, made_with = stored, {}
        if isinstance(stored, dict) and isinstance(stored.get("scores"), dict):
            if (version := stored.get("version")) != VERSION:
                raise CommandError(f"{path} has version {version!r}; this release reads {VERSION}")
            scores, made_with = stored["scores"], stored.get("made_with", {})
        if not isinstance(scores, dict) or not isinstance(made_with, dict):
            raise CommandError(f'{path}: a prior maps choices to scores, like {{"yes": -1.5}}')
        for choice in choices:
            if choice not in scores:
                raise CommandError(f"{path} has no score for the choice {choice!r}")
            if type(score := scores[choice]) not in (int, float) or not math.isfinite(score):
                raise CommandError(f"{path}: the score of {choice!r} is {score!r}, not a number")
        return Prior({choice: scores[choice] for choice in choices}, made_with)

    def check_fits(self, current: Mapping[str, Any]) -> None:
        """Scores on another scale would skew every ranking without a sign."""
        for name, value in current.items():
            if self.made_with.get(name, value) != value:
                raise CommandError(
                    f"the prior was estimated with another {flag(name)}; "
                    "use the same, or estimate a new one with --prior batch"
                )
