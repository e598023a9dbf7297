"""Evaluators that reproduce the official benchmarks, and submission writers for test servers."""

from .bdd100k import BDD100KEvaluator
from .boundary import BoundaryEvaluator
from .build import build_evaluator
from .cityscapes import CityscapesEvaluator
from .evaluator import Evaluator
from .segmentation import SegmentationEvaluator

__all__ = [
    "BDD100KEvaluator",
    "BoundaryEvaluator",
    "CityscapesEvaluator",
    "Evaluator",
    "SegmentationEvaluator",
    "build_evaluator",
]
