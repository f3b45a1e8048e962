"""A task is all that is the same for every row of a call. `running` runs one on rows."""

from .base import Task
from .custom import RunPolicy
from .decide import Decide
from .extract import Extract
from .generate import Generate
from .rank import Rank, Search
from .score import Score

__all__ = ["Decide", "Extract", "Generate", "Rank", "RunPolicy", "Score", "Search", "Task"]
