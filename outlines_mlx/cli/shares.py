"""The shares of each value among the rows, in a summary."""

from collections.abc import Mapping
from typing import Any

from ..calibration import Drift, Estimate
from ..calibration.report_json import as_data
from .console import printable


def of_job(drift: Drift) -> dict[str, Any]:
    """What the summary of a decider's job adds, as JSON data."""
    said = drift._report._provenance
    return {"shares": as_data(drift.shares) or None} | ({"labels": said} if said else {})


def flattened(summary: Mapping[str, Any]) -> dict[str, Any]:
    """With a figure for each share."""
    figures = {name: it for name, it in summary.items() if not (name == "shares" and it)}
    for name, shares in (summary.get("shares") or {}).items():
        for value, share in shares.items():
            it = Estimate(**share)
            figures[printable(f"share {name}={value}")] = (
                f"{it:.1%} ({it.low:.1%} to {it.high:.1%})"
            )
    return figures
