"""The exception for errors that a user can correct."""

from collections.abc import Iterable


class UserError(ValueError):
    """Invalid data, weights or settings. The message names the cause and the remedy."""


def format_truncated_list(items: Iterable[object], limit: int = 5) -> str:
    """Join items for a message, as in "a, b and 3 more".

    Args:
        items: converted with `str`.
        limit: the number of items that are shown.
    """
    names = [str(item) for item in items]
    remainder = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + remainder
