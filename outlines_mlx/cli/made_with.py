"""What a calibration, a decider or a prior was made with: a task's origin, and a few flags."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..origins import Settings, difference
from ..results.decision import digest
from . import migration
from .errors import CommandError, flag, spoken

# These shape the rows before a task sees them. One prompt comes filled in, and has no template.
_FLAGS = ("template", "system", "class")


def flags(settings: Mapping[str, Any]) -> Settings:
    return {flag(name): digest(settings[name]) for name in _FLAGS if name in settings}


def check_flags(path: Path, made_with: Mapping[str, Any], settings: Mapping[str, Any]) -> None:
    check(path, made_with, flags(settings) | migration.calibration_flags(settings, made_with))


def check(path: Path, made_with: Mapping[str, object], now: Mapping[str, object]) -> None:
    if other := difference(made_with, now):
        remedy = "use the same"
        if spoken(other) == "--prior":
            remedy += " (a job under --prior batch saves it as OUTPUT.prior.json)"
        raise CommandError(f"{path} was made with another {spoken(other)}; {remedy}")
