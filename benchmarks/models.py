"""Speedup of each model over its unaccelerated form: ``python -m benchmarks.models [CONFIG...]``.

The reference is the network without `accelerate`, in float32 and PyTorch's default memory format,
with losses computed on full-resolution logits.
"""

import argparse
import copy
import statistics

import torch
import torch.nn.functional as F
from detectron2.modeling import build_model

from afa_d2 import get_config
from afa_d2.layers import resize
from afa_d2.solver.build import build_optimizer
from afa_d2.tools.benchmark import build_random_workload

from . import baseline
from .timing import describe_hardware, measure_seconds

TABLE_3 = ["fcn_r50", "afa_fcn_r50", "unet", "afa_unet", "hrnet_w48", "afa_hrnet_w48"]
TABLE_7 = ["linear", "swap", "ca", "cbam", "both", "mff", "hma", "ssr"]
CONFIGS = [
    *(f"cityscapes/{name}.yaml" for name in [*TABLE_3, "bpnet_s3_w32", "bpnet_s4"]),
    *(f"table7/{name}.yaml" for name in TABLE_7),
    "camvid/afa_r18.yaml",
]
INFERENCE_SIZES = [(360, 480), (512, 1024)]
BATCH_SIZE = 2
CROP_SIZE = (256, 384)
TIMING_BUDGET_SECONDS = 1.0


def _ohem_loss(logits, labels):
    pixel_losses = F.cross_entropy(logits, labels, reduction="none").flatten()
    target_probability = logits.detach().softmax(1).gather(1, labels[:, None]).flatten()
    threshold = target_probability.sort().values[len(target_probability) // 16].clamp(min=0.7)
    return pixel_losses[target_probability <= threshold].mean()


def _dice_loss(logits, labels):
    probabilities = logits.softmax(1)
    target = F.one_hot(labels, logits.shape[1]).permute(0, 3, 1, 2)
    intersection = (probabilities * target).sum((0, 2, 3))
    total = (probabilities + target).sum((0, 2, 3))
    return (1 - (2 * intersection + 1) / (total + 1)).mean()


# The keys are the names of `Criterion`'s weight fields.
LOSSES = {
    "bce": baseline.bce,
    "rmi": baseline.rmi,
    "ce": F.cross_entropy,
    "ohem": _ohem_loss,
    "dice": _dice_loss,
}


def _copy_reference_network(model):
    network = copy.deepcopy(model.network).to(memory_format=torch.contiguous_format)
    network.criterion = model.criterion
    network.train_scales = model.train_scales
    return network


def _compute_reference_loss(network, images, labels):
    criterion = network.criterion
    size = labels.shape[1:]
    is_multi_scale = len(network.train_scales) > 1
    outputs = list(network.forward_scales(images, network.train_scales, size, is_multi_scale))

    def compute_main_loss(logits):
        weights = {name: getattr(criterion, name) for name in LOSSES}
        return sum(x * LOSSES[name](logits, labels) for name, x in weights.items() if x)

    def compute_auxiliary_loss(logits):
        if criterion.auxiliary == "main":
            return compute_main_loss(logits)
        return LOSSES[criterion.auxiliary](logits, labels)

    def fuse_scales(logits_by_scale):
        if not is_multi_scale:
            return logits_by_scale[0]
        pairs = zip(logits_by_scale, outputs, strict=True)
        return sum(logits * output.weight for logits, output in pairs)

    head = network.sem_seg_head
    main_logits = [resize(head.postprocess_logits(x.logits), size) for x in outputs]
    total = compute_main_loss(fuse_scales(main_logits))
    if criterion.scale:
        for logits in main_logits:
            total = total + criterion.scale * compute_auxiliary_loss(logits)
    for index, head in enumerate(network.stage_heads):
        logits = [resize(head.postprocess_logits(x.stage_logits[index]), size) for x in outputs]
        factor = criterion.level_factors[index] if criterion.level_factors else 1
        total = total + criterion.level * factor * compute_auxiliary_loss(fuse_scales(logits))
    return total


def _build_reference_step(cfg, network):
    optimizer = build_optimizer(cfg, network.train())
    class_count = network.sem_seg_head.num_classes
    images = torch.randn((BATCH_SIZE, 3, *CROP_SIZE), device=cfg.MODEL.DEVICE)
    labels = torch.randint(class_count, (BATCH_SIZE, *CROP_SIZE), device=cfg.MODEL.DEVICE)

    def run_step():
        _compute_reference_loss(network, images, labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def _build_reference_inference(network, size):
    image = torch.randint(256, (1, 3, *size), device=network.normalise.mean.device)

    @torch.no_grad()
    def run_inference():
        return network.eval()(image)

    return run_inference


def _measure_median_seconds(workload):
    """After a warmup call, time as many calls as fit in `TIMING_BUDGET_SECONDS`, at least one."""
    repeats = max(int(TIMING_BUDGET_SECONDS / measure_seconds(workload)), 1)
    return statistics.median(measure_seconds(workload) for _ in range(repeats))


def _format_cell(seconds, reference_seconds):
    return f"{seconds:.2f} s, {reference_seconds / seconds:.1f}×"


def benchmark_config(config_name):
    """Return a Markdown table row: inference at each of `INFERENCE_SIZES`, then a training step."""
    cfg = get_config(config_name, ["MODEL.WEIGHTS", "", "TEST.FLIP", False])
    cfg.TEST.SCALES = cfg.MODEL.SCALE_FUSION.TRAIN_SCALES
    model = build_model(cfg)
    reference = _copy_reference_network(model)
    cells = []
    for size in INFERENCE_SIZES:
        seconds = _measure_median_seconds(build_random_workload(cfg, model, 1, size, train=False))
        reference_seconds = _measure_median_seconds(_build_reference_inference(reference, size))
        cells.append(_format_cell(seconds, reference_seconds))
    seconds = _measure_median_seconds(
        build_random_workload(cfg, model, BATCH_SIZE, CROP_SIZE, train=True)
    )
    reference_seconds = _measure_median_seconds(_build_reference_step(cfg, reference))
    cells.append(_format_cell(seconds, reference_seconds))
    return f"| `{config_name.removesuffix('.yaml')}` | {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=CONFIGS)
    args = parser.parse_args()
    print(
        f"{describe_hardware()}. Inference at {INFERENCE_SIZES}; "
        f"a training step on {BATCH_SIZE} crops of {CROP_SIZE}."
    )
    for config_name in args.configs:
        print(benchmark_config(config_name), flush=True)


if __name__ == "__main__":
    main()
