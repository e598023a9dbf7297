"""Samplers, which are pure functions of the seed and the sample's position in the run.

A run therefore resumes exactly, and its batches do not depend on the number of GPUs.
"""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

# Columns of the result of `compute_class_centroids`.
_RECORD_COLUMN = 0
_LABEL_COLUMN = 1


class SampleSpec(NamedTuple):
    record_index: int
    centroid: tuple[int, int] | None  # the (row, column) that the crop must contain


class ClassUniformSampler:
    """An infinite sequence of shuffled epochs, of which a fraction is uniform over the classes."""

    def __init__(
        self,
        epoch_size: int,
        seed: int,
        *,
        num_classes: int = 0,
        fraction: float = 0.0,
        centroids: np.ndarray | None = None,
        extra_classes: Sequence[int] = (),
        extra_off_epoch: int = -1,
    ) -> None:
        """
        Args:
            epoch_size: the number of records in ``DATASETS.TRAIN``. Records with higher indices
                are from ``DATASETS.EXTRA``.
            seed: determines every epoch.
            num_classes: the number of classes to balance.
            fraction: of each epoch that is cropped around class centroids.
            centroids: (M, 4), from `compute_class_centroids` over all records.
            extra_classes: the classes that are sampled from extra records; empty means all.
            extra_off_epoch: the first epoch without extra records; -1 for none.
        """
        self.epoch_size = epoch_size
        self.seed = seed
        self.extra_off_epoch = extra_off_epoch
        self.samples_per_class = int(fraction * epoch_size / num_classes) if fraction else 0
        if centroids is None:
            centroids = np.empty((0, 4), int)
        if extra_classes:
            is_regular = centroids[:, _RECORD_COLUMN] < epoch_size
            centroids = centroids[is_regular | np.isin(centroids[:, _LABEL_COLUMN], extra_classes)]
        self.centroids_by_class = [
            centroids[centroids[:, _LABEL_COLUMN] == label] for label in range(num_classes)
        ]
        self._cached_epoch = -1
        self._cached_samples: list[SampleSpec] = []

    def __getitem__(self, position: int) -> SampleSpec:
        epoch, index = divmod(position, self.epoch_size)
        if self._cached_epoch != epoch:
            self._cached_samples = self._sample_epoch(epoch)
            self._cached_epoch = epoch
        return self._cached_samples[index]

    def _sample_epoch(self, epoch: int) -> list[SampleSpec]:
        rng = np.random.default_rng([self.seed, epoch])
        samples = []
        for centroids in self.centroids_by_class:
            if 0 <= self.extra_off_epoch <= epoch:
                centroids = centroids[centroids[:, _RECORD_COLUMN] < self.epoch_size]
            if len(centroids):
                # `np.resize` repeats the permutation for a class with too few centroids.
                indices = np.resize(rng.permutation(len(centroids)), self.samples_per_class)
                for record_index, _, row, column in centroids[indices].tolist():
                    samples.append(SampleSpec(record_index, (row, column)))
        record_indices = rng.permutation(self.epoch_size)[: self.epoch_size - len(samples)]
        samples += [SampleSpec(index, None) for index in record_indices.tolist()]
        return [samples[index] for index in rng.permutation(self.epoch_size)]


class InterleavedSampler:
    """Interleaves unlabelled samples in proportion to their number, up to half of all samples."""

    def __init__(
        self, labelled_sampler: ClassUniformSampler, unlabelled_offset: int, unlabelled_count: int
    ) -> None:
        """
        Args:
            labelled_sampler: supplies the remaining samples.
            unlabelled_offset: the index of the first unlabelled record.
            unlabelled_count: the number of unlabelled records.
        """
        self.labelled_sampler = labelled_sampler
        self.unlabelled_sampler = ClassUniformSampler(unlabelled_count, labelled_sampler.seed + 1)
        self.unlabelled_offset = unlabelled_offset
        period = unlabelled_count + max(labelled_sampler.epoch_size, unlabelled_count)
        self.unlabelled_fraction = Fraction(unlabelled_count, period)

    def __getitem__(self, position: int) -> SampleSpec:
        unlabelled_position = int(position * self.unlabelled_fraction)
        if int((position + 1) * self.unlabelled_fraction) == unlabelled_position:
            return self.labelled_sampler[position - unlabelled_position]
        index = self.unlabelled_sampler[unlabelled_position].record_index
        return SampleSpec(self.unlabelled_offset + index, None)
