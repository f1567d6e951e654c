"""Measure how well a model or a defence holds."""

from pullback.evaluation.evaluating import evaluate
from pullback.evaluation.result import Evaluation

__all__ = ["Evaluation", "evaluate"]
