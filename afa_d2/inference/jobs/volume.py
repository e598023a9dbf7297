"""Prediction of a medical volume file."""

from pathlib import Path

from ...data.file_matching import split_suffix
from ...data.readers.volumes import list_volume_files
from ...utils.errors import UserError
from ...visualization.drawing import encode_image
from ..volumes import predict_volume
from .base import SequentialJob


class VolumeJob(SequentialJob):
    """Predicts a volume into a label volume of the same file format."""

    def list_output_paths(self) -> list[Path]:
        _, suffix = split_suffix(self.input_path)
        volume_files = list_volume_files(Path(self.name + suffix))
        return [self.overlay_path, *reversed(volume_files)]

    def run(self) -> None:
        self._check_options()
        self.source_digest = self._compute_source_digest()
        output_paths = self.list_output_paths()
        self.is_skipped = self._are_up_to_date(output_paths)
        if self.is_skipped:
            return
        with self.outputs.stage_file(output_paths[-1], self.source_digest) as staged_path:
            overlay = predict_volume(self.predictor, self.input_path, staged_path)
            self.outputs.write(self.overlay_path, encode_image(overlay, "JPEG"), self.source_digest)
        self._remove_stale_outputs()

    def _check_options(self) -> None:
        if self.predictor.task != "sem_seg":
            raise UserError(
                f"{self.input_path} is a volume, which needs MODEL.TASK sem_seg, got "
                f"{self.predictor.task}."
            )
        image_options = {
            "--confidence": self.writer.confidence,
            "--attention": self.writer.attention,
            "--partner": self.ensemble_path is not None,
        }
        for option, is_set in image_options.items():
            if is_set:
                raise UserError(
                    f"{self.input_path} is a volume, and {option} applies to images. Remove it."
                )
