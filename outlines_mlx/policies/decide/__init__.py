"""Typed questions: worded as variants, tokenised as branches, and scored in shared trees."""

from .branches import BranchCache
from .question_set import QuestionSet

__all__ = ["BranchCache", "QuestionSet"]
