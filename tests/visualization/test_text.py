"""User-provided names are rendered literally in tables and images."""

import re
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from afa_d2.visualization.drawing import add_legend, draw_contact_sheet
from afa_d2.visualization.plots import plot_confusion_matrix
from afa_d2.visualization.tables import format_table

BLANK_IMAGE = np.zeros((1, 300, 3), np.uint8)


@pytest.mark.parametrize("first, second", [("café", "cafè"), ("дом", "лес"), ("猫", "犬")])
def test_non_ascii_names_are_drawn_without_missing_glyphs(first, second):
    for draw_name in (
        lambda name: add_legend(BLANK_IMAGE, [name], [(1, 2, 3)]),
        lambda name: draw_contact_sheet([(name, BLANK_IMAGE)]),
    ):
        assert not np.array_equal(draw_name(first), draw_name(second))
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # Matplotlib warns about a missing glyph.
        png = plot_confusion_matrix(np.ones((2, 3)), [first, "$x^"])
    assert png.startswith(b"\x89PNG")


@given(st.text("a1.|\\<[*`", min_size=1))
def test_table_escapes_markdown_in_names(name):
    row = format_table([[name, 1.0]], ["class", "IoU"]).splitlines()[2]
    cells = re.findall(r"((?:\\.|[^|\\])+)\|", row)
    assert [re.sub(r"\\(.)", r"\1", cell.strip()) for cell in cells] == [name, "1.00"]
    assert not re.search(r"[<[*`]", re.sub(r"\\.", "", row))
