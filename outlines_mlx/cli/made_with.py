"""What a calibration, a decider or a prior was made with: a task's origin, and a few flags."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..calibration import Calibration, stored
from ..options import OPTIONS
from ..origins import Settings, difference
from ..results.decision import digest
from . import migration
from .errors import CommandError, flag, spoken

# These shape the rows before a task sees them. One prompt comes filled in, and has no template.
_FLAGS = ("template", "system", "class")


def flags(settings: Mapping[str, Any]) -> Settings:
    return {flag(name): digest(settings[name]) for name in _FLAGS if name in settings}


def save(calibration: Calibration, path: Path, flags: Mapping[str, object]) -> None:
    """The flags lie apart from the origin, since no result can be compared with them."""
    stored.save(path, "calibration", calibration._to_dict() | {"flags": flags})


def load(path: Path) -> tuple[Calibration, Settings]:
    with stored.opened(path, "calibration") as content:
        return Calibration._from_dict(content), content["made_with"] | content.get("flags", {})


def check_flags(path: Path, made_with: Settings, settings: Mapping[str, Any]) -> None:
    check(path, made_with, flags(settings) | migration.calibration_flags(settings, made_with))


def check(path: Path, made_with: Mapping[str, object], now: Mapping[str, object]) -> None:
    if other := difference(made_with, now):
        remedy = "use the same"
        if spoken(other) == "--prior":
            remedy += " (a job under --prior batch saves it as OUTPUT.prior.json)"
        raise CommandError(f"{path} was made with another {spoken(other)}; {remedy}")


def options_in(made_with: Settings) -> dict[str, Any]:
    """The library options that can be applied again. An origin has only a digest of the others."""
    options = {name: it for name, it in made_with.items() if name in OPTIONS}
    options.pop("template_kwargs", None)
    if not isinstance(options.get("prior"), dict):
        options.pop("prior", None)
    if bias := options.get("logit_bias"):
        options["logit_bias"] = {int(token): float(it) for token, it in bias.items()}
    return options


def has_unranked_fields(made_with: Settings) -> bool:
    """Whether its records' values were written token by token."""
    return made_with.get("rank_fields") is False or migration.has_unranked_fields(made_with)
