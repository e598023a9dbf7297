"""Slice-by-slice prediction of a medical volume."""

from pathlib import Path

import cv2
import numpy as np

from ..data import LabelSpace
from ..data.catalog import get_metadata
from ..data.readers.volumes import Volume, read_scan, write_label_volume
from ..utils.errors import UserError
from ..visualization.drawing import add_legend, downsample, draw_contact_sheet, draw_overlay
from .predictor import Predictor

_MAX_PREVIEW_SLICES = 36
_MAX_PANEL_SIZE = 320


def predict_volume(predictor: Predictor, input_path: Path, output_path: Path) -> np.ndarray:
    """Write the labels of a volume, with the volume's geometry.

    Args:
        predictor: of a segmentation model.
        input_path: the volume.
        output_path: the label volume to write.

    Returns:
        An (h, w, 3) uint8 RGB grid of overlays of evenly spaced slices.
    """
    scan = read_scan(input_path)
    if predictor.ranges:
        raise UserError(
            f"{input_path} is a volume, and this model was trained on bands of images "
            "(INPUT.RANGES is set)."
        )
    modality_count = scan.voxels.shape[3]
    training_datasets = predictor.cfg.DATASETS.TRAIN
    if training_datasets:
        modalities = get_metadata(training_datasets[0]).get("modalities")
        if modalities and len(modalities) != modality_count:
            raise UserError(
                f"{input_path} has {modality_count} modalities, but the model was trained on "
                f"{' and '.join(modalities)}. Stack those, in that order, along a fourth axis."
            )
    slices = ((index, scan.get_rgb_slice(index)) for index in range(len(scan.voxels)))
    labels = np.stack([result.labels for _, result in predictor.stream(slices)])
    write_label_volume(labels, scan.geometry, output_path)
    return _draw_slice_overlays(scan, labels, predictor.label_space)


def _draw_slice_overlays(scan: Volume, labels: np.ndarray, label_space: LabelSpace) -> np.ndarray:
    positions = np.linspace(0, len(labels) - 1, _MAX_PREVIEW_SLICES)
    panels = []
    for index in np.unique(positions.round().astype(int)):
        first_channel = downsample(scan.get_rgb_slice(index), _MAX_PANEL_SIZE)[..., :1]
        panel_labels = downsample(labels[index], _MAX_PANEL_SIZE, cv2.INTER_NEAREST)
        overlay = draw_overlay(
            first_channel.repeat(3, 2), panel_labels, label_space.colors, label_space.background
        )
        panels.append((f"slice {index}", overlay))
    return add_legend(draw_contact_sheet(panels, columns=6), label_space.names, label_space.colors)
