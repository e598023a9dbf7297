"""Prediction of image files, in a pipeline that overlaps reading, inference and writing."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm import tqdm

from ...data import read_image
from ...utils.errors import UserError
from ...utils.prefetch import prefetch_map
from ...visualization.drawing import encode_image
from ..ensemble import append_ensemble_image
from .base import JobContext, Prediction, PredictionJob

# If any image has more pixels, the I/O threads are disabled to keep only one image in memory.
_MAX_PREFETCH_PIXELS = 25_000_000
_IO_THREAD_COUNT = 2
_PREFETCH_DEPTH = 16


class ImageJob(PredictionJob):
    """Predicts an image that fits in one array. `run_image_jobs` runs these jobs."""

    def list_output_paths(self) -> list[Path]:
        return [self.overlay_path, *self.writer.list_paths(self.name)]

    def read_input(self) -> np.ndarray | None:
        """Return the (H, W, C) image, or None if the job is skipped or has failed."""
        try:
            self.source_digest = self._compute_source_digest()
            if self._are_up_to_date(self.list_output_paths()):
                self._remove_stale_outputs()
                self.is_skipped = True
                return None
            image = read_image(self.input_path, self.predictor.ranges)
            return append_ensemble_image(image, self.ensemble_path, self.predictor)
        except UserError as error:
            self.record_failure(error)
            return None

    def write_outputs(self, prediction: Prediction) -> None:
        overlay = encode_image(prediction.result.draw_preview(), "JPEG")
        contents = [overlay, *self.writer.encode(prediction.result, prediction.attention_maps)]
        for path, content in zip(self.list_output_paths(), contents, strict=True):
            self.outputs.write(path, content, self.source_digest)
        self._remove_stale_outputs()


def run_image_jobs(jobs: Sequence[ImageJob], context: JobContext) -> None:
    """Run image jobs, batching their images. An unreadable image fails only its own job.

    Args:
        jobs: in the order in which they are predicted.
        context: that of the jobs.
    """
    has_large_image = any(_is_large_image(job.input_path) for job in jobs)
    thread_count = 0 if has_large_image else _IO_THREAD_COUNT

    def read_input(job: ImageJob) -> tuple[ImageJob, np.ndarray | None]:
        return job, job.read_input()

    def iterate_images() -> Iterator[tuple[ImageJob, np.ndarray]]:
        inputs = prefetch_map(read_input, jobs, thread_count, _PREFETCH_DEPTH)
        for job, image in tqdm(inputs, desc="Predicting", total=len(jobs), disable=not jobs):
            if image is not None:
                yield job, image
            del image  # free a large image before the next is read

    def write_outputs(prediction: Prediction) -> None:
        job: ImageJob = prediction.key
        job.write_outputs(prediction)

    predictions = context.predict_images(iterate_images())
    for _ in prefetch_map(write_outputs, predictions, thread_count, _PREFETCH_DEPTH):
        pass


def _is_large_image(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            return image.width * image.height > _MAX_PREFETCH_PIXELS
    except Exception:  # the error is reported when the image is read
        return False
