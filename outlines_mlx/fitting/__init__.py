"""Learning from labelled rows: a linear head on the network's hidden states, and its calibration.

`heads` learns from hidden states, `training` picks a head, the label scores or both for each
question, and a `Decider` runs the `task` that answers with what was picked.
"""

from .decider import Decider, load_decider
from .extractor import Extractor, load_extractor
from .extractor_training import fit_extractor, is_schema
from .training import fit

__all__ = [
    "Decider",
    "Extractor",
    "fit",
    "fit_extractor",
    "is_schema",
    "load_decider",
    "load_extractor",
]
