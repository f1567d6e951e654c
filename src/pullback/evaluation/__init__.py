"""Measure how well a model or a defence holds."""

from pullback.evaluation.evaluating import evaluate
from pullback.evaluation.result import Evaluation
from pullback.evaluation.rules import Rules

__all__ = ["Evaluation", "Rules", "evaluate"]
