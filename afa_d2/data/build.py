"""Data loaders for training and evaluation, sharded across ranks."""

import logging
import math
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch.utils.data import DataLoader

from ..utils.errors import UserError
from ..utils.prefetch import prefetch_map
from ..utils.workers import WorkerPool
from .catalog import Record, get_label_space
from .centroids import compute_class_centroids
from .dataset_mapper import TrainMapper, convert_to_tensor
from .formats.registration import bind_dataset_names
from .readers.images import rescale_intensity
from .readers.samples import read_record_image
from .records import load_records
from .resize import resize_for_inference
from .sampling import ClassUniformSampler, InterleavedSampler, SampleSpec

logger = logging.getLogger(__name__)

Batch = list[dict[str, Any]]

# For one rank's micro-batch. This is 128 Cityscapes frames, so a larger batch is a config error.
_MAX_BATCH_PIXELS = 1 << 28


class _SampleRequest(NamedTuple):
    position: int  # in the run, over all ranks; seeds the augmentation
    spec: SampleSpec


class _TrainDataset:
    def __init__(self, records: list[Record], mapper: TrainMapper, seed: int) -> None:
        self.records = records
        self.mapper = mapper
        self.seed = seed

    def __getitem__(self, request: _SampleRequest) -> dict[str, Any]:
        rng = np.random.default_rng([self.seed, request.position, 1])
        return self.mapper(self.records[request.spec.record_index], rng, request.spec.centroid)


class TrainLoader:
    """An infinite iterable of micro-batches, ``SOLVER.ACCUMULATION_STEPS`` for each iteration.

    An iteration's samples, over all ranks, depend only on ``SEED`` and the iteration number.
    """

    def __init__(self, cfg: CfgNode, unlabelled: Sequence[Record] = ()) -> None:
        """
        Args:
            cfg: the training config.
            unlabelled: records without labels, to interleave with the training set.
        """
        self.total_batch_size = cfg.SOLVER.IMS_PER_BATCH
        self.micro_batch_size = _compute_micro_batch_size(cfg)
        records, sampler = _build_records_and_sampler(cfg)
        self.sampler: ClassUniformSampler | InterleavedSampler = sampler
        if unlabelled:
            self.sampler = InterleavedSampler(sampler, len(records), len(unlabelled))
        self.worker_count = cfg.DATALOADER.NUM_WORKERS
        is_cuda = cfg.MODEL.DEVICE.startswith("cuda")
        worker_type = cfg.DATALOADER.WORKER_TYPE
        if worker_type == "auto":
            worker_type = "process" if is_cuda and sys.platform != "win32" else "thread"
        self.uses_processes = worker_type == "process" and self.worker_count > 0
        self.pins_memory = is_cuda and torch.cuda.is_available()
        mapper = TrainMapper(cfg, shared_cache=self.uses_processes)
        self.dataset = _TrainDataset([*records, *unlabelled], mapper, sampler.seed)

    def __iter__(self) -> Iterator[Batch]:
        return self.iterate_from(0)

    def iterate_from(self, iteration: int) -> Generator[Batch, None, None]:
        """Yield this rank's micro-batches, from the first one of ``iteration`` on."""
        start = iteration * self.total_batch_size + comm.get_rank()
        positions = count(start, step=comm.get_world_size())
        requests = (_SampleRequest(position, self.sampler[position]) for position in positions)
        with closing(self._load_samples(requests)) as samples:
            while True:
                yield list(islice(samples, self.micro_batch_size))

    def _load_samples(self, requests: Iterator[_SampleRequest]) -> Generator[Any, None, None]:
        with ExitStack() as stack:
            map_sample: Any = self.dataset.__getitem__
            process_count = self.worker_count if self.uses_processes else 0
            if self.uses_processes:
                map_sample = WorkerPool(map_sample, process_count, _disable_multithreading)
            device = torch.cuda.current_device() if self.pins_memory else None

            def load_sample(request: _SampleRequest) -> dict[str, Any]:
                sample = map_sample(request)
                if device is not None:
                    torch.cuda.set_device(device)  # a new thread would initialize GPU 0
                    sample |= {key: sample[key].pin_memory() for key in ("image", "sem_seg")}
                return sample

            prefetch_count = 2 * max(self.micro_batch_size, process_count)
            samples = prefetch_map(load_sample, requests, self.worker_count, prefetch_count)
            stack.callback(samples.close)
            if self.uses_processes:
                stack.callback(map_sample.close)  # runs first, so no thread waits for a worker
            for sample in samples:  # noqa: UP028 - `yield from` would close `samples` first
                yield sample


build_train_loader = TrainLoader


def build_test_loader(cfg: CfgNode, name: str) -> DataLoader:
    """Return a loader of this rank's images, for Detectron2's `inference_on_dataset`.

    Args:
        cfg: its ``INPUT`` keys determine the preprocessing, as in `DefaultPredictor`.
        name: a registered dataset.
    """
    records: Any = load_records(name)[comm.get_rank() :: comm.get_world_size()]
    return DataLoader(records, collate_fn=partial(_load_test_batch, cfg))


def _compute_micro_batch_size(cfg: CfgNode) -> int:
    total_batch_size = cfg.SOLVER.IMS_PER_BATCH
    world_size = comm.get_world_size()
    accumulation_steps = cfg.SOLVER.ACCUMULATION_STEPS
    micro_batch_size, remainder = divmod(total_batch_size, world_size * accumulation_steps)
    if remainder:
        raise UserError(
            f"SOLVER.IMS_PER_BATCH {total_batch_size} is the batch size over all GPUs, and does "
            f"not divide among {world_size} processes × SOLVER.ACCUMULATION_STEPS "
            f"{accumulation_steps}. Change the number of GPUs or of accumulation steps; another "
            "batch size changes the training recipe."
        )
    if micro_batch_size * math.prod(cfg.INPUT.CROP.SIZE) > _MAX_BATCH_PIXELS:
        raise UserError(
            f"A batch of {micro_batch_size} crops of {cfg.INPUT.CROP.SIZE} is over the limit of "
            f"{_MAX_BATCH_PIXELS:,} pixels. Lower INPUT.CROP.SIZE or SOLVER.IMS_PER_BATCH."
        )
    return micro_batch_size


def _disable_multithreading() -> None:
    cv2.setNumThreads(0)
    torch.set_num_threads(1)


def _build_records_and_sampler(cfg: CfgNode) -> tuple[list[Record], ClassUniformSampler]:
    uniform = cfg.DATALOADER.CLASS_UNIFORM
    if cfg.DATASETS.EXTRA and not uniform.FRACTION:
        raise UserError(
            "DATASETS.EXTRA is sampled only if DATALOADER.CLASS_UNIFORM.FRACTION is above 0, got "
            f"{uniform.FRACTION}. Increase it, or pass DATASETS.EXTRA '()'."
        )
    train_names = bind_dataset_names(cfg.DATASETS.TRAIN, cfg.DATASETS.FOLDER)
    extra_names = bind_dataset_names(cfg.DATASETS.EXTRA, cfg.DATASETS.FOLDER)
    train_records = _load_labelled_records(train_names)
    extra_records = _load_labelled_records(extra_names)
    if not train_records:
        raise UserError("There is no training dataset. Set DATASETS.TRAIN or DATASETS.FOLDER.")
    logger.info("Training on %d images and %d extra ones.", len(train_records), len(extra_records))
    records = train_records + extra_records
    sampler = ClassUniformSampler(
        epoch_size=len(train_records),
        seed=cfg.SEED if cfg.SEED >= 0 else comm.shared_random_seed(),
        num_classes=len(get_label_space(train_names[0])),
        fraction=uniform.FRACTION,
        centroids=compute_class_centroids(records, uniform.TILE) if uniform.FRACTION else None,
        extra_classes=uniform.EXTRA_CLASSES,
        extra_off_epoch=uniform.EXTRA_OFF_EPOCH,
    )
    return records, sampler


def _load_labelled_records(dataset_names: Sequence[str]) -> list[Record]:
    records = []
    for name in dataset_names:
        dataset_records = load_records(name)
        if not all("sem_seg_file_name" in record for record in dataset_records):
            raise UserError(f"The dataset {name} has no labels, so it cannot be trained on.")
        records += dataset_records
    return records


def _load_test_batch(cfg: CfgNode, records: Sequence[Record]) -> Batch:
    (record,) = records
    image = read_record_image(record, cfg.INPUT.RANGES)
    image = rescale_intensity(image, cfg.INPUT.RANGES)
    tensor = convert_to_tensor(resize_for_inference(image, cfg), cfg.INPUT.FORMAT)
    return [record | {"image": tensor, "height": image.shape[0], "width": image.shape[1]}]
