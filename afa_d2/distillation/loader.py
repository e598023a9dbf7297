"""A training loader that adds the teacher's output to each batch."""

import logging
import math
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from statistics import mean

import torch
from detectron2.config import CfgNode

from ..config.nodes import list_dataset_names
from ..data import Record, get_label_space
from ..data.build import Batch, TrainLoader
from ..data.dataset_mapper import convert_to_tensor
from ..data.readers.images import load_array, rescale_intensity
from ..data.resize import resize_image
from ..utils.errors import UserError
from ..utils.sequences import subsample_evenly
from .teacher import Teacher, TeacherOutput
from .unlabeled import load_unlabeled_records

logger = logging.getLogger(__name__)

# Limits for precomputed teacher outputs: of one input image, and of all outputs together.
_MAX_IMAGE_PIXELS = 1 << 22
_MAX_CACHE_BYTES = 4e9
# The mean image size is estimated from this many records.
_SIZE_SAMPLE_COUNT = 16


class DistillationLoader(TrainLoader):
    """Adds "teacher_output", a `TeacherOutput`, to crops.

    If the images total at most ``DISTILL.MEGAPIXELS``, the teacher predicts each once, and that
    output is warped to each crop. Otherwise it predicts all unlabelled crops, and labelled ones up
    to half of the batch: predicting all would cost more iterations than it gains.
    """

    def __init__(self, cfg: CfgNode) -> None:
        if not cfg.INPUT.CROP.ENABLED:
            raise UserError(
                "Distillation requires crops of one size, but INPUT.CROP.ENABLED is False. Set "
                "INPUT.CROP.ENABLED True."
            )
        self.teacher = Teacher(cfg)
        unlabelled_records = []
        if cfg.DISTILL.UNLABELLED:
            unlabelled_records = load_unlabeled_records(
                path=Path(cfg.DISTILL.UNLABELLED),
                label_space=get_label_space(cfg.DATASETS.TRAIN[0]),
                excluded_datasets=list_dataset_names(cfg),
            )
            logger.info("The teacher labels %d more images and frames.", len(unlabelled_records))
        super().__init__(cfg, unlabelled_records)
        self.unlabelled_file_names = {record["file_name"] for record in unlabelled_records}
        self.cached_outputs: dict[str, TeacherOutput] = {}
        if cfg.DISTILL.MEGAPIXELS:
            self._precompute_outputs(max_total_pixels=1e6 * cfg.DISTILL.MEGAPIXELS)

    def iterate_from(self, iteration: int) -> Generator[Batch, None, None]:
        with closing(super().iterate_from(iteration)) as batches:
            yield from map(self._add_teacher_outputs, batches)

    def _precompute_outputs(self, max_total_pixels: float) -> None:
        records = self.dataset.records
        sampled_records = subsample_evenly(records, _SIZE_SAMPLE_COUNT)
        mean_pixels = mean(
            math.prod(self._compute_input_size(record)) for record in sampled_records
        )
        if mean_pixels > min(max_total_pixels / len(records), _MAX_IMAGE_PIXELS):
            logger.info("The images are too many or too large, so the teacher predicts crops.")
            return
        logger.info("The teacher predicts each of the %d images once.", len(records))
        remaining_bytes = _MAX_CACHE_BYTES
        for record in records:
            if remaining_bytes <= 0:
                break
            input_size = self._compute_input_size(record)
            if math.prod(input_size) <= _MAX_IMAGE_PIXELS:
                output = self._predict_image(record, input_size)
                self.cached_outputs[record["file_name"]] = output
                remaining_bytes -= output.logits.nbytes + output.features.nbytes

    def _compute_input_size(self, record: Record) -> list[int]:
        """Return the (H, W) at which the teacher predicts the record's image."""
        sample = self.dataset.mapper.sample_cache[record]
        stored_size = [round(length / sample.scale) for length in sample.labels.shape]
        return self.teacher.compute_input_size(stored_size)

    def _predict_image(self, record: Record, input_size: list[int]) -> TeacherOutput:
        mapper = self.dataset.mapper
        image = load_array(mapper.sample_cache[record].image, record["file_name"])
        image = rescale_intensity(image, mapper.augmentation.ranges)
        image = resize_image(image, width_height=input_size[::-1])
        (output,) = self.teacher(convert_to_tensor(image[None], mapper.channel_order))
        return output

    def _add_teacher_outputs(self, batch: Batch) -> Batch:
        unlabelled_crops = []
        labelled_crops = []
        for crop in batch:
            if output := self.cached_outputs.get(crop["file_name"]):
                crop["teacher_output"] = output.warp_to_crop(
                    crop["to_image"], crop["image"].shape[1:]
                )
            elif crop["file_name"] in self.unlabelled_file_names:
                unlabelled_crops.append(crop)
            else:
                labelled_crops.append(crop)
        if uncached_crops := unlabelled_crops + labelled_crops:
            selected_count = max(len(unlabelled_crops), math.ceil(len(uncached_crops) / 2))
            selected_crops = uncached_crops[:selected_count]
            outputs = self.teacher(torch.stack([crop["image"] for crop in selected_crops]))
            for crop, output in zip(selected_crops, outputs, strict=True):
                crop["teacher_output"] = output
        return batch
