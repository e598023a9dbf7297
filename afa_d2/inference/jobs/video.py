"""Resumable prediction of a video file."""

import shutil
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ...data.readers.video import Timing, VideoReader, VideoWriter
from ...utils.errors import UserError
from ...utils.file_io import METADATA_DIRECTORY
from ...utils.prefetch import prefetch_map
from ..results import Result
from ..writers import OVERLAY_DIRECTORY, SUFFIX_BY_DIRECTORY
from .base import Prediction, SequentialJob

_FRAME_INDEX_DIGITS = 6
_WRITER_THREAD_COUNT = 2


class _FrameKey(NamedTuple):
    """Identifies a frame.

    Attributes:
        output_paths: the files to write for the frame. Empty if they are already up to date.
        timing: from `VideoReader`, for `VideoWriter`.
    """

    output_paths: list[Path]
    timing: Timing


class VideoJob(SequentialJob):
    """Predicts a video into one mask per frame and an overlay video.

    Frame outputs are written to a hidden staging directory, from which an interrupted job resumes.
    They move to their final paths when the video is complete.
    """

    @property
    def overlay_path(self) -> Path:
        return Path(OVERLAY_DIRECTORY, f"{self.name}.mp4")

    def list_output_paths(self) -> list[Path]:
        """Return the overlay and, since the frame count is unknown, the existing frame outputs."""
        frame_paths = []
        for path in self._list_frame_paths(frame_index=0):
            frame_paths += self._find_frame_files(path.parent, path.suffix)
        return [self.overlay_path, *frame_paths]

    def run(self) -> None:
        self._check_options()
        self.source_digest = self._compute_source_digest()
        with (
            VideoReader(self.input_path) as video,
            self.outputs.stage_file(self.overlay_path, self.source_digest) as staged_overlay_path,
        ):
            frame_count = self._write_video(video, staged_overlay_path)
            frame_paths = []
            for frame_index in range(frame_count):
                frame_paths += self._list_frame_paths(frame_index)
            for path in frame_paths:
                staged_path = self._staging_directory / path
                if self._are_up_to_date([staged_path]):
                    self.outputs.move(staged_path, path, self.source_digest)
            self._remove_stale_files(self._find_all_frame_files(), frame_paths)
        shutil.rmtree(self.outputs.directory / self._staging_directory, ignore_errors=True)

    @cached_property
    def _staging_directory(self) -> Path:
        return Path(METADATA_DIRECTORY, "frames", self.name)

    def _check_options(self) -> None:
        if self.ensemble_path:
            raise UserError(
                f"{self.input_path} is a video, and --partner applies to images. Remove it."
            )
        if self.predictor.ranges:
            raise UserError(
                f"{self.input_path} is a video, and this model was trained on bands of images "
                "(INPUT.RANGES is set)."
            )

    def _write_video(self, video: VideoReader, overlay_path: Path) -> int:
        """Stage each frame's outputs, write the overlay video, and return the frame count."""
        frame_count = 0
        with VideoWriter(overlay_path, video) as video_writer:
            predictions = self._iterate_predictions(video)
            overlays = prefetch_map(self._write_frame, predictions, _WRITER_THREAD_COUNT)
            for overlay, timing in overlays:
                video_writer.write(overlay, timing)
                frame_count += 1
            video_writer.finish()
        return frame_count

    def _iterate_frames(self, video: VideoReader) -> Iterator[tuple[_FrameKey, np.ndarray]]:
        total = video.stream.frames or None
        progress_bar = tqdm(video, desc=self.input_path.name, total=total, unit="frame")
        for frame_index, (image, timing) in enumerate(progress_bar):
            yield _FrameKey(self._list_frame_paths(frame_index), timing), image

    def _iterate_predictions(self, video: VideoReader) -> Iterator[Prediction]:
        """Yield the saved results up to the first frame without one, and predict from there on."""
        frames = self._iterate_frames(video)
        for key, image in frames:
            result = self._read_saved_result(key.output_paths, image)
            if result is None:
                yield from self.context.predict_images(chain([(key, image)], frames))
                return
            yield Prediction(key._replace(output_paths=[]), result, attention_maps=None)

    def _read_saved_result(self, output_paths: list[Path], image: np.ndarray) -> Result | None:
        staged_paths = [self._staging_directory / path for path in output_paths]
        for paths in (staged_paths, output_paths):
            if self._are_up_to_date(paths):
                return self.writer.read_result(self.outputs.directory / paths[-1], image)
        return None

    def _write_frame(self, prediction: Prediction) -> tuple[np.ndarray, Timing]:
        """Stage a frame's outputs, and return its overlay and its timing."""
        key, result, attention_maps = prediction
        if key.output_paths:
            staged_paths = [self._staging_directory / path for path in key.output_paths]
            contents = self.writer.encode(result, attention_maps)
            for path, content in zip(staged_paths, contents, strict=True):
                self.outputs.write(path, content, self.source_digest)
            if result.boundary is not None:
                # Draw the saved map, so that a resumed job produces the same video.
                saved_map_path = self.outputs.directory / staged_paths[-1]
                result = self.writer.read_result(saved_map_path, result.image)
        # The legend lists all classes, so that every frame has the same size.
        return result.draw_preview(legend="all"), key.timing

    def _list_frame_paths(self, frame_index: int) -> list[Path]:
        return self.writer.list_paths(f"{self.name}/{frame_index:0{_FRAME_INDEX_DIGITS}d}")

    def _find_all_frame_files(self) -> Iterable[Path]:
        """Yield the existing frame outputs of any options."""
        for directory, suffix in SUFFIX_BY_DIRECTORY.items():
            yield from self._find_frame_files(Path(directory, self.name), suffix)

    def _find_frame_files(self, directory: Path, suffix: str) -> list[Path]:
        """Return the files in the relative ``directory`` that are named by a frame index."""
        return [
            directory / path.name
            for path in (self.outputs.directory / directory).glob(f"*{suffix}")
            if path.stem.isdecimal() and len(path.stem) >= _FRAME_INDEX_DIGITS
        ]
