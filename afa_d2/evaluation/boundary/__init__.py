"""The BSDS500 boundary benchmark (Arbeláez, Maire, Fowlkes and Malik, 2011), in process."""

from .evaluator import BoundaryEvaluator

__all__ = ["BoundaryEvaluator"]
