"""Markdown tables."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from tabulate import tabulate

_MARKDOWN_SPECIAL_CHARACTER = re.compile(r"[\\|<\[`*]")


def format_table(rows: Iterable[Sequence[Any]], headers: Sequence[str]) -> str:
    """Format a Markdown table, with the first column left-aligned and the others right-aligned.

    Args:
        rows: the cells. Floats get two decimals, None becomes a dash, and strings are escaped so
            that they render literally.
        headers: one per column.
    """
    cells = [[_format_cell(value) for value in row] for row in rows]
    alignments = ["left"] + ["right"] * (len(headers) - 1)
    return tabulate(
        cells,
        headers=[_format_cell(header) for header in headers],
        tablefmt="pipe",
        disable_numparse=True,
        colalign=alignments if cells else None,
    )


def _format_cell(value: Any) -> str:
    if isinstance(value, str):
        single_line = " ".join(value.splitlines())
        return _MARKDOWN_SPECIAL_CHARACTER.sub(r"\\\g<0>", single_line)
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.2f}"
    return str(value)
