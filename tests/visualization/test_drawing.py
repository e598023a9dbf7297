"""Overlays and contact sheets."""

import numpy as np
import pytest
from PIL import Image

from afa_d2 import Result
from afa_d2.data.label_space import build_label_space
from afa_d2.visualization.drawing import draw_contact_sheet


def create_white_image(size):
    return np.full((size, size, 3), 255, np.uint8)


@pytest.mark.parametrize(
    "class_names, background_label",
    [(["no", "yes"], 0), (["cell", "Background"], 1), (["a", "bg", "c"], 1), (list("abc"), None)],
)
def test_overlay_leaves_the_background_unchanged(class_names, background_label):
    image = np.asarray(Image.effect_noise((6, 4), 9).convert("RGB"))
    labels = (np.arange(24).reshape(4, 6) % len(class_names)).astype(np.uint8)
    overlay = Result(image, labels, build_label_space(class_names)).overlay()
    is_unchanged = (overlay == image).all(axis=2)
    assert np.array_equal(is_unchanged, labels == background_label)


@pytest.mark.parametrize("panel_size", [240, 480, 1024])
def test_captions_are_legible_when_the_sheet_is_scaled_to_1000_pixels(panel_size):
    sheet = draw_contact_sheet([("H", create_white_image(panel_size))] * 4)
    glyph_height = (sheet < 128).any(axis=(1, 2)).sum()
    assert glyph_height * 1000 / sheet.shape[1] >= 10


@pytest.mark.parametrize("prefix", ["ground truth ", "backbone.decoder.stages.3.node" * 3])
def test_captions_wider_than_their_panel_are_not_truncated(prefix):
    image = create_white_image(32)
    first_sheet = draw_contact_sheet([(f"{prefix}1", image), ("other", image)])
    second_sheet = draw_contact_sheet([(f"{prefix}2", image), ("other", image)])
    assert first_sheet.shape[1] < 400
    is_different = (first_sheet != second_sheet).any(axis=(0, 2))
    assert is_different.any()
    assert np.flatnonzero(is_different).max() < first_sheet.shape[1] / 2
