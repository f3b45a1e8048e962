"""Learning from labelled rows: a linear head on the network's hidden states, and its calibration.

`heads` learns from hidden states, `training` picks a head, the label scores or both for each
question, and a `Decider` runs the `task` that answers with what was picked. A `Labelling` finds
the rows to label in a `pool` of texts: a `student` picks those that teach, and a `ledger` keeps
track.
"""

from .decider import Decider, load_decider
from .extractor import Extractor, load_extractor
from .extractor_training import fit_extractor, is_schema
from .labelling import Labelling, begin_labelling, load_labelling, revise_labelling
from .training import fit

__all__ = [
    "Decider",
    "Extractor",
    "Labelling",
    "begin_labelling",
    "fit",
    "fit_extractor",
    "is_schema",
    "load_decider",
    "load_extractor",
    "load_labelling",
    "revise_labelling",
]
