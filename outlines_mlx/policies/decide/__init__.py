"""Typed questions: worded as views, tokenised as branches, and all read in one move."""

from .branches import BranchCache
from .survey import Survey

__all__ = ["BranchCache", "Survey"]
