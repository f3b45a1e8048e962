"""The flags that a calibration or a decider was made with. Under others, its promise is void."""

from collections.abc import Mapping
from pathlib import Path

from ...calibration import Calibration
from ...options import PENALTIES
from ...origins import difference
from ...results.decision import digest
from ..errors import CommandError, flag

# The settings of a job that change its probabilities, and that no result shows.
_DECISIVE = (
    *("template", "system", "template_kwargs", "thinking", "by", "end", "prior"),
    *("schema", "rank_fields", "extra_keys", "whitespace_pattern"),
    *("temperature", "top_k", "top_p", "min_p", "logit_bias", *PENALTIES, "no_chat"),
)
# Digests of the model's files, for results that were stored without their origin.
OF_FILES = ("model", "adapter_path")


def of_settings(
    settings: Mapping[str, object], names: tuple[str, ...] = _DECISIVE
) -> dict[str, str]:
    # `--chat` only says what is the default.
    settings = {**settings, "no_chat": settings.get("chat") is False}
    settings["rank_fields"] = settings.get("rank_fields") or None
    return {flag(name): digest(settings.get(name)) for name in names}


def has_unranked_fields(calibration: Calibration | None) -> bool:
    """Whether it was made from records whose values were written token by token."""
    if calibration is None or calibration._type != "record":
        return False
    return calibration._made_with.get("--rank-fields") in (digest(None), digest(False))


def check(path: Path, calibration: Calibration, now: Mapping[str, object]) -> None:
    then = dict(calibration._made_with)
    if has_unranked_fields(calibration):  # With --no-rank-fields, or before it was the default.
        then["--rank-fields"] = digest(None)
    if other := difference(then, now):
        remedy = "use the same"
        if other == "--prior":
            remedy += " (a job under --prior batch saves it as OUTPUT.prior.json)"
        raise CommandError(f"{path} was made with another {other}; {remedy}")
