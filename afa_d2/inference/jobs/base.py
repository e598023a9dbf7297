"""What all prediction jobs share: output paths, up-to-date checks and failure reporting."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...data.readers.volumes import list_volume_files
from ...utils.errors import UserError
from ...utils.file_io import OutputDirectory, compute_digest, compute_file_digest
from ..results import Result
from ..writers import OVERLAY_DIRECTORY, PredictionWriter, list_possible_output_paths


class Prediction(NamedTuple):
    """A result, with the caller's key for its image and the image's attention maps, if enabled."""

    key: Any
    result: Result
    attention_maps: np.ndarray | None


@dataclass(frozen=True)
class JobContext:
    """The state that the jobs of one command share.

    Attributes:
        writer: the predictor and the output options.
        outputs: the output directory.
        settings_digest: ``writer.compute_digest()``, computed once since it hashes the weights.
    """

    writer: PredictionWriter
    outputs: OutputDirectory
    settings_digest: str

    def predict_images(self, images: Iterable[tuple[Any, np.ndarray]]) -> Iterator[Prediction]:
        """Predict pairs of a key and an (H, W, C) image, lazily and in order."""

        def attach_attention_maps() -> Iterator[tuple[Any, np.ndarray]]:
            for key, image in images:
                yield (key, self.writer.draw_attention(image)), image
                del image  # free a large image before the next is read

        results = self.writer.predictor.stream(attach_attention_maps(), self.writer.confidence)
        for (key, attention_maps), result in results:
            yield Prediction(key, result, attention_maps)
            del result


class PredictionJob(ABC):
    """The prediction of one input file. Output paths are relative to the output directory.

    Args:
        context: shared by all jobs.
        input_path: the file to predict.
        name: the stem of the output files.
        ensemble_path: the ensemble member's input file, if there is an ensemble member.

    Attributes:
        source_digest: identifies the input and the settings in the output index. It is set when the
            job starts.
        is_skipped: whether the outputs were already up to date.
        error_message: why the job failed, or None.
    """

    def __init__(
        self, context: JobContext, input_path: Path, name: str, ensemble_path: Path | None
    ) -> None:
        self.context = context
        self.writer = context.writer
        self.predictor = context.writer.predictor
        self.outputs = context.outputs
        self.input_path = input_path
        self.name = name
        self.ensemble_path = ensemble_path
        self.source_digest = ""
        self.is_skipped = False
        self.error_message: str | None = None

    @property
    def overlay_path(self) -> Path:
        return Path(OVERLAY_DIRECTORY, f"{self.name}.jpg")

    @abstractmethod
    def list_output_paths(self) -> list[Path]:
        """Return the overlay, then the other outputs. The mask, if there is one, is last."""

    def record_failure(self, error: UserError) -> None:
        self.error_message = str(error)
        if self.outputs.get_sources(self.overlay_path):
            self.error_message += " Its earlier results were left."

    def _compute_source_digest(self) -> str:
        return compute_digest(self._list_source_digests())

    def _list_source_digests(self) -> list[str]:
        paths = [*list_volume_files(self.input_path), self.ensemble_path]
        digests = [compute_file_digest(path) for path in paths if path and os.path.isfile(path)]
        return [self.context.settings_digest, *digests]

    def _are_up_to_date(self, paths: Iterable[Path]) -> bool:
        return all(self.source_digest in self.outputs.get_sources(path) for path in paths)

    def _remove_stale_outputs(self) -> None:
        self._remove_stale_files(list_possible_output_paths(self.name), self.list_output_paths())

    def _remove_stale_files(
        self, candidate_paths: Iterable[Path], current_paths: Iterable[Path]
    ) -> None:
        """Delete outputs of another input or model, which could be mistaken for this job's."""
        for path in set(candidate_paths).difference(current_paths):
            source_digests = self.outputs.get_sources(path)
            if source_digests and self.source_digest not in source_digests:
                self.outputs.remove(path)


class SequentialJob(PredictionJob):
    """A job that runs alone, not in a pipeline with other inputs."""

    @abstractmethod
    def run(self) -> None:
        """Write the outputs that are not up to date. Raise `UserError` for an invalid input."""
