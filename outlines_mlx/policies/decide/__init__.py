"""Typed questions: worded as variants, tokenised as branches, and all read in one move."""

from .branches import BranchCache
from .question_set import QuestionSet

__all__ = ["BranchCache", "QuestionSet"]
