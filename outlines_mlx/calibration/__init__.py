"""From results and their right answers to probabilities that can be acted on. Needs no model.

`items` puts every kind of result in one form, `scaling` fits its probabilities, and `guarantees`
finds what may be promised of them. SciPy is needed to fit and to evaluate, never to apply.
"""

from .calibration import Calibration, calibrate, load_calibration
from .report import Estimate, Report, evaluate

__all__ = ["Calibration", "Estimate", "Report", "calibrate", "evaluate", "load_calibration"]
