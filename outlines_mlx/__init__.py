"""Constrained generation with log-probabilities for Outlines on MLX."""

import importlib
from typing import TYPE_CHECKING, Any

from .compat import hooks, host
from .errors import (
    ConstraintError,
    ContextLengthError,
    LoadError,
    NumericalError,
    OutlinesMLXError,
    OutOfMemoryError,
    PromptError,
    RejectedError,
    TruncatedError,
    TruncationWarning,
)
from .quotes import Quote
from .results import (
    Alternative,
    Answer,
    Candidate,
    Completion,
    Decision,
    ExtractedField,
    Extraction,
    Field,
    Ranking,
    Token,
    ToolCall,
    Usage,
    bits_per_byte,
    from_dict,
    perplexity,
)
from .results.places import Place

if TYPE_CHECKING:
    from . import generate, questions, samplers
    from .calibration import (
        CalibratedRecord,
        Calibration,
        Drift,
        Estimate,
        Report,
        calibrate,
        evaluate,
        load_calibration,
    )
    from .constraints.constraint import Constraint
    from .documents import read_document
    from .fitting import Decider, Extractor, Labelling
    from .loading import from_mlxlm, load
    from .model import Model
    from .policies.custom import Probe
    from .policies.extract import ExtractionWording
    from .running import TokenStream

__version__ = "0.1.0"
__all__ = [
    "Alternative",
    "Answer",
    "CalibratedRecord",
    "Calibration",
    "Candidate",
    "Completion",
    "Constraint",
    "ConstraintError",
    "ContextLengthError",
    "Decider",
    "Decision",
    "Drift",
    "Estimate",
    "ExtractedField",
    "Extraction",
    "ExtractionWording",
    "Extractor",
    "Field",
    "Labelling",
    "LoadError",
    "Model",
    "NumericalError",
    "OutOfMemoryError",
    "OutlinesMLXError",
    "Place",
    "Probe",
    "PromptError",
    "Quote",
    "Ranking",
    "RejectedError",
    "Report",
    "Token",
    "TokenStream",
    "ToolCall",
    "TruncatedError",
    "TruncationWarning",
    "Usage",
    "bits_per_byte",
    "calibrate",
    "evaluate",
    "from_dict",
    "from_mlxlm",
    "generate",
    "load",
    "load_calibration",
    "perplexity",
    "questions",
    "read_document",
    "samplers",
]

# MLX, transformers and Outlines take seconds to import. `--help` and stored results need none.
_LAZY_NAMES = {
    **dict.fromkeys(["CalibratedRecord", "Calibration", "Drift"], ".calibration"),
    **dict.fromkeys(["Estimate", "Report"], ".calibration"),
    **dict.fromkeys(["calibrate", "evaluate", "load_calibration"], ".calibration"),
    "Constraint": ".constraints.constraint",
    "Decider": ".fitting",
    "ExtractionWording": ".policies.extract",
    "Extractor": ".fitting",
    "Labelling": ".fitting",
    "Model": ".model",
    "Probe": ".policies.custom",
    "TokenStream": ".running",
    "from_mlxlm": ".loading",
    "load": ".loading",
    "read_document": ".documents",
}


def __getattr__(name: str) -> Any:
    if name in ("generate", "questions", "samplers"):
        return importlib.import_module(f".{name}", __name__)
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(_LAZY_NAMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


host.preload_openblas()
host.keep_float32_exact()
host.quieten_transformers()
hooks.install()
