"""From results and their right answers to probabilities that can be acted on. Needs no model.

`items` puts every kind of result in one form, `scaling` fits its probabilities, and `guarantees`
finds what may be promised of them. SciPy is needed to fit and to evaluate, never to apply.
"""

from . import report_html, report_json, report_text  # noqa: F401  They register the views.
from .calibrating import calibrate
from .calibration import Calibration, load_calibration
from .drift import Drift
from .intervals import Estimate
from .items import CalibratedRecord
from .report import Report, evaluate

__all__ = [
    "CalibratedRecord",
    "Calibration",
    "Drift",
    "Estimate",
    "Report",
    "calibrate",
    "evaluate",
    "load_calibration",
]
