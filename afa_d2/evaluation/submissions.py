"""Submission files for the Cityscapes and BDD100K test servers, verified before writing."""

import io
import json
import logging
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from ..data import Record
from ..data.readers.masks import encode_mask
from ..utils.errors import UserError, format_truncated_list
from ..utils.file_io import OutputDirectory
from .evaluator import Evaluator, Metrics

logger = logging.getLogger(__name__)

_ARCHIVE_FILE = "submission.zip"
_SCALABEL_FILE = "submission.json"


class Submission(Evaluator):
    """Writes ``submission.zip``: one single-channel PNG per frame, with the dataset's label ids."""

    @property
    def stored_values(self) -> Sequence[int]:
        """The mask value of each class."""
        return self.label_space.values or range(len(self.label_space))

    def files(self) -> list[str]:
        return [*super().files(), _ARCHIVE_FILE]

    def measure(self, record: Record, prediction: np.ndarray) -> Any:
        """Encode a prediction as a PNG file, and verify it by decoding it.

        Args:
            record: the frame's dataset record.
            prediction: (H, W) class indices.
        """
        lookup_table = np.array(self.stored_values, self.label_space.dtype)
        png = encode_mask(lookup_table[prediction])
        with Image.open(io.BytesIO(png)) as mask:
            decoded = np.asarray(mask)
        if decoded.shape != prediction.shape:
            raise UserError(
                f"The encoded mask for {record['file_name']} has shape {decoded.shape}, expected "
                f"{prediction.shape}."
            )
        is_valid = np.isin(decoded, self.stored_values)
        if not is_valid.all():
            raise UserError(
                f"The encoded mask for {record['file_name']} has the value "
                f"{decoded[~is_valid][0]}, expected one of {list(self.stored_values)}."
            )
        return png

    def summarise(self, measures: Mapping[str, Any]) -> Metrics:
        if self.outputs is None:
            raise UserError(f"{self.dataset_name} has no labels; a submission needs an OUTPUT_DIR.")
        missing_names = [file_name for file_name in self.records if file_name not in measures]
        if missing_names:
            raise UserError(
                f"The submission needs all {len(self.records)} frames, but would lack "
                f"{format_truncated_list(missing_names)}. Predict every frame."
            )
        self.write_submission(measures, self.outputs)
        logger.info("Wrote a submission of %d frames to %s.", len(measures), self.output_dir)
        return {"frames": len(measures)}

    def write_submission(self, measures: Mapping[str, Any], outputs: OutputDirectory) -> None:
        """Write the archive.

        Args:
            measures: each frame's PNG file, by the image's file name.
            outputs: the destination.
        """
        with outputs.stage_file(_ARCHIVE_FILE) as path, zipfile.ZipFile(path, "w") as archive:
            for file_name, png in measures.items():
                archive.writestr(_get_mask_name(self.records[file_name]), png)


class _EncodedFrame(NamedTuple):
    png: bytes
    scalabel_labels: list[dict[str, Any]]


class BDD100KSubmission(Submission):
    """Also writes the masks to ``masks/``, and to ``submission.json`` in Scalabel's RLE format.

    The toolkit's documentation specifies masks, whereas the AFA authors submitted RLE.
    """

    def files(self) -> list[str]:
        mask_paths = [f"masks/{_get_mask_name(record)}" for record in self.records.values()]
        return [*super().files(), _SCALABEL_FILE, *mask_paths]

    def measure(self, record: Record, prediction: np.ndarray) -> _EncodedFrame:
        """Encode a prediction as a PNG file and as one RLE per predicted class.

        Args:
            record: the frame's dataset record.
            prediction: (H, W) class indices.
        """
        column_major = np.asfortranarray(prediction)  # as pycocotools requires
        predicted_classes = np.flatnonzero(np.bincount(prediction.ravel()))
        scalabel_labels = []
        for index, label in enumerate(predicted_classes):
            rle = coco_mask.encode((column_major == label).view(np.uint8))
            rle["counts"] = rle["counts"].decode()
            category = self.label_space.names[label]
            scalabel_labels.append({"id": str(index), "category": category, "rle": rle})
        encoded_area = coco_mask.area([entry["rle"] for entry in scalabel_labels]).sum()
        if encoded_area != prediction.size:
            raise UserError(
                f"The RLE masks for {record['file_name']} cover {encoded_area} pixels, expected "
                f"{prediction.size}."
            )
        png = super().measure(record, prediction)
        return _EncodedFrame(png, scalabel_labels)

    def write_submission(
        self, measures: Mapping[str, _EncodedFrame], outputs: OutputDirectory
    ) -> None:
        """Write the archive, the mask files and the Scalabel file.

        Args:
            measures: each encoded frame, by the image's file name.
            outputs: the destination.
        """
        png_by_file_name = {file_name: frame.png for file_name, frame in measures.items()}
        super().write_submission(png_by_file_name, outputs)
        for file_name, png in png_by_file_name.items():
            outputs.write(f"masks/{_get_mask_name(self.records[file_name])}", png)
        scalabel_frames = [
            {"name": Path(file_name).name, "labels": frame.scalabel_labels}
            for file_name, frame in measures.items()
        ]
        outputs.write(_SCALABEL_FILE, json.dumps(scalabel_frames))


def _get_mask_name(record: Record) -> str:
    return f"{record['name']}.png"
