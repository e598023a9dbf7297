"""Label-error detection, from the logits that the training steps already compute."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import LabelSpace
from ..data.readers.images import convert_to_rgb
from ..evaluation.failure_cases import ComparisonRow, render_comparison_sheet
from ..layers import resize

_MAX_CANDIDATES = 8


class LabelErrorCandidate(NamedTuple):
    """An augmented training crop whose labels the model contradicts.

    Attributes:
        margin: the crop's value of `compute_error_margins`.
        file_name: the image that the crop was taken from.
        image: (H, W, 3) uint8 RGB.
        labels: (H, W) ground truth.
        prediction: (H, W) predicted labels.
    """

    margin: float
    file_name: str
    image: np.ndarray
    labels: np.ndarray
    prediction: np.ndarray


def compute_error_margins(logits: Tensor, labels: Tensor, ignore_value: int) -> Tensor:
    """Return the (N,) mean squared margin between the predicted and the labelled class.

    A pixel's margin is the highest probability minus that of its label, and 0 if it is ignored.
    Squaring emphasises confident disagreement, which is typical of a mislabelled region, over the
    uncertainty along contours.

    Args:
        logits: (N, K, h, w).
        labels: (N, H, W), which are resized to (h, w).
        ignore_value: the label of ignored pixels.
    """
    labels = F.interpolate(labels[:, None].float(), logits.shape[2:], mode="nearest-exact").long()
    is_labelled = labels != ignore_value
    probabilities = logits.float().softmax(dim=1)
    label_probabilities = probabilities.gather(1, labels * is_labelled)
    margins = probabilities.amax(dim=1, keepdim=True) - label_probabilities
    return (margins.square() * is_labelled).mean(dim=(1, 2, 3))


class LabelErrorDetector:
    """Keeps the training crops with the highest margins, at most one per image.

    Args:
        label_space: the dataset's classes.
        ignore_value: the label of ignored pixels in the training batches.
        is_bgr: whether the batches' images are in BGR order.

    Attributes:
        seen: the file names of all processed images.
        cases: the candidates, in descending order of margin.
    """

    def __init__(self, label_space: LabelSpace, ignore_value: int, is_bgr: bool) -> None:
        self.label_space = label_space
        self.ignore_value = ignore_value
        self.is_bgr = is_bgr
        self.seen_file_names: set[str] = set()
        self.candidates: list[LabelErrorCandidate] = []

    @torch.no_grad()
    def process_batch(
        self, batch: Sequence[dict[str, Any]], logits: Tensor, size_divisibility: int
    ) -> None:
        """Update the candidates from one training batch.

        Args:
            batch: N samples with a ``file_name``, a (C, H, W) ``image`` and an (H, W) ``sem_seg``.
                A batch without file names, or with crops of different sizes, is skipped.
            logits: (N, K, h, w), for the padded crops.
            size_divisibility: the crops were padded to a multiple of this.
        """
        crop_shapes = {sample["sem_seg"].shape for sample in batch}
        if len(crop_shapes) > 1 or "file_name" not in batch[0]:
            return
        labels = torch.stack([sample["sem_seg"] for sample in batch]).to(logits.device).int()
        height, width = labels.shape[1:]
        padding = (0, -width % size_divisibility, 0, -height % size_divisibility)
        labels = F.pad(labels, padding, value=self.ignore_value)
        margins = compute_error_margins(logits, labels, self.ignore_value).tolist()
        for index, (sample, margin) in enumerate(zip(batch, margins, strict=True)):
            self.seen_file_names.add(sample["file_name"])
            if len(self.candidates) == _MAX_CANDIDATES and margin <= self.candidates[-1].margin:
                continue
            candidate = self._build_candidate(sample, logits[index], labels[index], margin)
            self.merge_candidates([candidate])

    def merge_candidates(self, candidates: Sequence[LabelErrorCandidate]) -> None:
        """Merge ``candidates``, such as those of another rank, into the stored ones."""
        ascending = sorted([*self.candidates, *candidates], key=lambda candidate: candidate.margin)
        # Later entries overwrite earlier ones, which leaves each image's highest margin.
        by_file_name = {candidate.file_name: candidate for candidate in ascending}
        descending = sorted(by_file_name.values(), key=lambda candidate: -candidate.margin)
        self.candidates = descending[:_MAX_CANDIDATES]

    def render_jpeg(self) -> bytes:
        """Render the comparison sheet of the candidates, whose rows are numbered from 1."""
        rows = [
            ComparisonRow(str(number), candidate.image, candidate.labels, candidate.prediction)
            for number, candidate in enumerate(self.candidates, start=1)
        ]
        return render_comparison_sheet(rows, self.label_space)

    def _build_candidate(
        self, sample: dict[str, Any], logits: Tensor, padded_labels: Tensor, margin: float
    ) -> LabelErrorCandidate:
        """Copy a sample, its (K, h, w) logits and its padded labels to unpadded NumPy arrays."""
        height, width = sample["sem_seg"].shape
        prediction = resize(logits[None].float(), padded_labels.shape)[0].argmax(dim=0)
        is_ignored = padded_labels == self.ignore_value
        labels = padded_labels.masked_fill(is_ignored, self.label_space.ignore)
        image = convert_to_rgb(sample["image"].permute(1, 2, 0).cpu().numpy())
        if self.is_bgr:
            image = image[..., ::-1]
        return LabelErrorCandidate(
            margin=margin,
            file_name=sample["file_name"],
            image=np.ascontiguousarray(image),
            labels=labels[:height, :width].cpu().numpy().astype(self.label_space.dtype),
            prediction=prediction[:height, :width].cpu().numpy().astype(self.label_space.dtype),
        )
