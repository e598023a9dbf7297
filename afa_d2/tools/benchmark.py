"""``afa-d2 benchmark``: what a config's model costs, measured with random weights."""

import logging
import resource
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from tabulate import tabulate
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from ..config.nodes import copy_config
from ..engine.config_loading import read_described_checkpoint
from ..engine.config_resolution import Purpose, resolve_config, uses_dataset_directory
from ..engine.train_step import TrainStep
from ..solver.build import build_optimizer
from ..utils.constants import MAX_SIDE
from ..utils.errors import UserError

logger = logging.getLogger(__name__)


def measure_cost(
    cfg: CfgNode, size: Sequence[int], repeats: int = 3, train: bool = False
) -> dict[str, float]:
    """Log and return the parameter count, the latency, the peak memory and the MAC count.

    Args:
        cfg: from `get_config`.
        size: the images' height and width.
        repeats: the number of timed calls after the first.
        train: measure one accumulation step instead of one prediction.
    """
    if repeats < 1:
        raise UserError(f"--repeats must be >= 1, got {repeats}.")
    if min(size) < 1 or max(size) > MAX_SIDE:
        raise UserError(f"--size must be in [1, {MAX_SIDE}], got {size[0]}x{size[1]}.")
    checkpoint = read_described_checkpoint(cfg)
    has_dataset = uses_dataset_directory(cfg, checkpoint)
    cfg = resolve_config(cfg, Purpose.NEW_RUN if has_dataset else Purpose.PREDICTION, checkpoint)
    model = build_model(cfg)
    image_count = cfg.SOLVER.IMS_PER_BATCH // cfg.SOLVER.ACCUMULATION_STEPS if train else 1
    workload = build_random_workload(cfg, model, image_count, size, train)
    first_seconds = measure_seconds(workload)
    seconds = [measure_seconds(workload) for _ in range(repeats)]
    cost = {
        "parameters_M": sum(x.numel() for x in model.parameters()) / 1e6,
        "first_call_s": first_seconds,
        "latency_s": statistics.median(seconds),
        "images_per_s": image_count * repeats / sum(seconds),
        "peak_memory_GB": get_peak_memory() / 1e9,
        "prediction_GMAC": count_multiply_accumulates(cfg, size) / 1e9,
    }
    job = f"Training step of {image_count} images" if train else f"Prediction at {cfg.TEST.SCALES}"
    hardware = f"{model.device}, {torch.get_num_threads()} threads, {model.compute_dtype}"
    logger.info("%s, %d×%d, %s:\n%s", job, *size, hardware, tabulate(cost.items(), floatfmt=".3f"))
    return cost


def build_random_workload(
    cfg: CfgNode, model: Any, image_count: int, size: Sequence[int], train: bool
) -> Callable[[], Any]:
    """Return a function that runs a training step or a prediction on random tensors.

    Args:
        cfg, size, train: as for `measure_cost`.
        model: built from ``cfg``.
        image_count: the batch size.
    """
    class_count = cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES
    channel_count = len(model.pixel_mean)
    batch = [
        {
            "image": torch.randint(256, (*size, channel_count), dtype=torch.uint8).permute(2, 0, 1),
            "sem_seg": torch.randint(class_count, tuple(size), dtype=torch.int16),
        }
        for _ in range(image_count)
    ]
    if train:
        train_step = TrainStep(cfg, model, build_optimizer(cfg, model))
        return lambda: train_step.step([batch])
    model.eval().mark_trained()
    return torch.no_grad()(lambda: model(batch))


def count_multiply_accumulates(cfg: CfgNode, size: Sequence[int]) -> float:
    """Count one prediction's MACs in convolutions and matrix products, on fake tensors.

    Args:
        cfg, size: as for `measure_cost`.
    """
    cfg = copy_config(cfg, {"MODEL.DEVICE": "cpu", "MODEL.PRECISION": "float32"})
    model = build_model(cfg).eval()
    model.mark_trained()
    with FakeTensorMode(allow_non_fake_inputs=True), FlopCounterMode(display=False) as counter:
        images = torch.zeros(1, len(model.pixel_mean), *size)
        model.predict(images, size, cfg.TEST.SCALES, cfg.TEST.FLIP)
    return counter.get_total_flops() / 2


def measure_seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def get_peak_memory() -> int:
    """Return the bytes allocated on the GPU if one is in use, or else the process's peak RSS."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
