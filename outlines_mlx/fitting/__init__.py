"""Learning from labelled rows: a linear head on the network's hidden states, and its calibration.

`reading` gives a text's hidden states and label scores, `heads` learns from the states, `training`
picks the better of the two or both, and a `Decider` answers with what was picked.
"""

from .decider import Decider, load_decider
from .reading import Reader
from .training import fit

__all__ = ["Decider", "Reader", "fit", "load_decider"]
