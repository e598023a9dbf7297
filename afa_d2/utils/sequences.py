"""Subsampling of sequences."""

from collections.abc import Sequence
from typing import TypeVar

Item = TypeVar("Item")


def subsample_evenly(items: Sequence[Item], sample_count: int) -> list[Item]:
    """Return evenly spaced items, in order.

    Args:
        items: the population.
        sample_count: 0, or more than ``len(items)``, selects all.
    """
    sample_count = min(sample_count or len(items), len(items))
    indices = ((2 * index + 1) * len(items) // (2 * sample_count) for index in range(sample_count))
    return [items[index] for index in indices]
