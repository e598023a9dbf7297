"""The evaluators' base class: measure each image, gather across ranks, and summarize."""

import json
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..data import LabelSpace, Record, get_label_space, load_records
from ..data.prediction_marker import describe_predicted_labels
from ..data.readers.masks import read_mask
from ..inference.logits import Logits
from ..utils.dataset_names import get_display_name
from ..utils.distributed import comm
from ..utils.file_io import OutputDirectory

logger = logging.getLogger(__name__)

Metrics = dict[str, float]

SCORES_FILE = "scores.json"


class Evaluator:
    """The interface of Detectron2's `DatasetEvaluator`, in steps that also score saved files.

    It does not inherit from that class, so that exported models are scored without Detectron2.
    """

    task = "sem_seg"  # the key of the model's output, and of the results
    primary_metric = "mIoU"  # selects the best checkpoint
    saved_suffixes: tuple[str, ...] = (".png",)  # of prediction files
    scores_missing_files = False  # whether a missing prediction file counts as all wrong

    def __init__(
        self,
        dataset_name: str,
        output_dir: Path | None = None,
        refine: Callable[[Record, np.ndarray], np.ndarray] | None = None,
    ) -> None:
        """
        Args:
            dataset_name: a registered dataset.
            output_dir: if given, receives ``scores.json`` and the evaluator's other files.
            refine: postprocesses each (H, W) prediction before it is measured.
        """
        self.dataset_name = dataset_name
        self.title = get_display_name(dataset_name)
        self.outputs = OutputDirectory(output_dir, "score") if output_dir else None
        self.refine = refine
        self.settings: dict[str, Any] = {"dataset": self.title}  # recorded with the scores
        self.label_space = get_label_space(dataset_name)
        # Prediction files hold class indices or colors, whatever the dataset's masks hold.
        self.saved_space = LabelSpace(
            self.label_space.names,
            self.label_space.colors,
            ignored_colors=self.label_space.ignored_colors,
            has_color_masks=self.label_space.has_color_masks,
            more_colors=self.label_space.more_colors,
        )
        self.records = {record["file_name"]: record for record in load_records(dataset_name)}
        self.reset()

    @property
    def output_dir(self) -> Path | None:
        return self.outputs.directory if self.outputs else None

    def files(self) -> list[str]:
        """Return the names of the files that `evaluate` writes to `outputs`."""
        return [SCORES_FILE]

    def save_to(self, outputs: OutputDirectory) -> None:
        outputs.check_writable(self.files())
        self.outputs = outputs

    def measure(self, record: Record, prediction: np.ndarray) -> Any:
        """Return the per-image statistics that `summarise` needs. Must be thread-safe.

        Args:
            record: from `load_records`.
            prediction: (H, W) labels or boundary probabilities.
        """
        raise NotImplementedError

    def summarise(self, measures: Mapping[str, Any]) -> Metrics:
        """Compute the metrics from the results of `measure`, by file name."""
        raise NotImplementedError

    def prediction(self, output: Mapping[str, Any]) -> np.ndarray:
        """Convert a model's output dict to the (H, W) array that `measure` takes."""
        return Logits.from_values(output["sem_seg"]).compute_labels(self.label_space)

    def read_saved(self, path: Path, record: Record) -> np.ndarray:
        """Read the (H, W) array that `measure` takes.

        Args:
            path: a file such as `afa-d2 predict` writes.
            record: the image that it belongs to.
        """
        return read_mask(path, self.saved_space, record.get("box"))

    def reset(self) -> None:
        self.measures: dict[str, Any] = {}

    def process(self, inputs: Sequence[dict[str, Any]], outputs: Sequence[dict[str, Any]]) -> None:
        for sample, output in zip(inputs, outputs, strict=True):
            self.process_one(self.records[sample["file_name"]], self.prediction(output))

    def process_one(self, record: Record, prediction: np.ndarray) -> None:
        if self.refine:
            prediction = self.refine(record, prediction)
        self.measures[record["file_name"]] = self.measure(record, prediction)

    def evaluate(self) -> dict[str, Metrics] | None:
        shards = comm.gather(self.measures)
        if not comm.is_main_process():
            return None
        gathered = {name: measure for shard in shards for name, measure in shard.items()}
        scores = self.summarise({name: gathered[name] for name in self.records if name in gathered})
        if warning := describe_predicted_labels(self.records.values(), self.title):
            logger.warning("%s", warning)
        self.save_scores(scores, image_count=len(gathered))
        return {self.task: scores}

    def save_scores(self, scores: Metrics, image_count: int) -> None:
        if self.outputs:
            content = serialize_metrics(scores, image_count=image_count, settings=self.settings)
            self.outputs.write(SCORES_FILE, content)


def serialize_metrics(scores: Metrics, **metadata: Any) -> str:
    """Return JSON with the unrounded metrics (null for NaN), followed by ``metadata``."""
    plain = {name: None if math.isnan(score) else score for name, score in scores.items()}
    return json.dumps(plain | metadata, indent=2) + "\n"
