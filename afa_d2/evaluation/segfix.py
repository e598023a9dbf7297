"""SegFix (Yuan, Xie, Chen and Wang, ECCV 2020): boundary pixels take an interior pixel's label."""

import numpy as np

from ..data import Record
from ..data.datasets.files import index_files_by_id, require_directory
from ..data.readers.boundaries import read_mat
from ..data.readers.labels import check_same_size
from ..utils.errors import UserError, format_truncated_list

_ARCHIVE = "SegFix's offset_semantic.zip (or pass TEST.SEGFIX False)"
_DIRECTORY_BY_SPLIT = {"val": "val/offset_pred", "test": "test_offset"}
_OFFSET_SCALE = 2  # pixels per unit of offset


class SegFix:
    """Refines label maps with the published offsets for Cityscapes.

    Args:
        split: ``"val"`` or ``"test"``.
        records: the split's records, each of which must have an offset file.
    """

    def __init__(self, split: str, records: list[Record]) -> None:
        if split not in _DIRECTORY_BY_SPLIT:
            raise UserError(
                "SegFix offsets exist only for the Cityscapes splits 'val' and 'test', got split "
                f"{split!r}. Set TEST.SEGFIX False."
            )
        split_directory = _DIRECTORY_BY_SPLIT[split]
        relative_path = f"cityscapes/offset_semantic/{split_directory}/semantic/offset_hrnext"
        directory = require_directory(_ARCHIVE, relative_path)
        self.offset_paths = index_files_by_id(directory, "_leftImg8bit", suffixes=[".mat"])
        image_ids = [record["image_id"] for record in records]
        missing_ids = [image_id for image_id in image_ids if image_id not in self.offset_paths]
        if missing_ids:
            raise UserError(
                f"{directory} has no offset file for {format_truncated_list(missing_ids)}. "
                f"Extract {_ARCHIVE}."
            )

    def __call__(self, record: Record, labels: np.ndarray) -> np.ndarray:
        """Return the refined (H, W) labels.

        Args:
            record: the image's dataset record.
            labels: the (H, W) prediction, which is not modified.
        """
        path = self.offset_paths[record["image_id"]]
        offsets = read_mat(path).get("mat", np.empty(0))
        if offsets.shape[2:] != (2,):
            raise UserError(
                f"{path} must hold an array 'mat' of shape (H, W, 2), got shape {offsets.shape}. "
                f"Extract {_ARCHIVE}."
            )
        row_offsets, column_offsets = np.moveaxis(offsets, 2, 0)
        check_same_size(row_offsets.shape, labels.shape, str(path), "its image")
        height, width = labels.shape
        rows, columns = np.nonzero((row_offsets != 0) | (column_offsets != 0))
        source_rows = _shift_indices(rows, row_offsets[rows, columns], height)
        source_columns = _shift_indices(columns, column_offsets[rows, columns], width)
        refined_labels = labels.copy()
        refined_labels[rows, columns] = labels[source_rows, source_columns]
        return refined_labels


def _shift_indices(indices: np.ndarray, offsets: np.ndarray, axis_length: int) -> np.ndarray:
    shifted = np.rint(indices + _OFFSET_SCALE * offsets.astype(float))
    return shifted.astype(int).clip(0, axis_length - 1)
