"""Prediction of a TIFF file that is georeferenced or too large for one array."""

from contextlib import ExitStack
from pathlib import Path

from ...data.readers.rasters import Raster
from ...visualization.drawing import encode_image
from ..georeference import read_georeference
from ..rasters import predict_raster
from ..writers import ATTENTION_DIRECTORY, CONFIDENCE_DIRECTORY, MASK_DIRECTORY, OVERLAY_DIRECTORY
from .base import SequentialJob


class RasterJob(SequentialJob):
    """Predicts a raster tile by tile, into GeoTIFFs."""

    def list_output_paths(self) -> list[Path]:
        return [self.overlay_path, *self.writer.list_paths(self.name, is_raster=True)]

    def run(self) -> None:
        self.source_digest = self._compute_source_digest()
        self.is_skipped = self._are_up_to_date(self.list_output_paths())
        if not self.is_skipped:
            self._write_outputs()
        self._remove_stale_outputs()

    def _write_outputs(self) -> None:
        with ExitStack() as stack:
            staged_paths = {}
            # The stack commits in reverse order, so the mask appears last.
            for path in reversed(self.list_output_paths()):
                staging = self.outputs.stage_file(path, self.source_digest)
                staged_paths[path.parent.name] = stack.enter_context(staging)
            preview = predict_raster(
                self.predictor,
                Raster(self.input_path),
                labels_path=staged_paths[MASK_DIRECTORY],
                confidence_path=staged_paths.get(CONFIDENCE_DIRECTORY),
            )
            staged_paths[OVERLAY_DIRECTORY].write_bytes(
                encode_image(preview.result.draw_preview(), "JPEG")
            )
            attention_maps = self.writer.draw_attention(preview.image)
            if attention_maps is not None:
                staged_paths[ATTENTION_DIRECTORY].write_bytes(encode_image(attention_maps, "PNG"))

    def _list_source_digests(self) -> list[str]:
        # The georeference may be in a sidecar file, which the file digest does not cover.
        georeference = read_georeference(self.input_path)
        return [*super()._list_source_digests(), georeference.compute_digest()]
