"""Inference and training against the literal baseline: ``python -m benchmarks.network [CASE...]``.

Uses a GPU if one is available. The baseline then runs under float16 autocast, like the authors'
code.
"""

import argparse
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch

from .baseline import Baseline
from .timing import describe_hardware, measure_in_subprocess, measure_seconds

# afa_d2 and Detectron2 are imported inside functions. Every subprocess imports this module, and
# they would count towards the baseline's memory and startup time.

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ON_GPU = DEVICE == "cuda"
DLA34_CONFIG = "cityscapes/afa_dla34.yaml"
DLA102X_CONFIG = "cityscapes/afa_dla102x.yaml"
FIVE_SCALES = [0.5, 1.0, 1.5, 1.75, 2.0]
CHECKPOINTING_OPTS = ["MODEL.ACTIVATION_CHECKPOINTING", True]
PRECISION_OPTS = {"default": [], "float32": ["MODEL.PRECISION", "float32"]}


def _make_noise(shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


def _create_baseline_autocast():
    return torch.autocast(DEVICE, torch.float16, enabled=ON_GPU)


def _build_baseline_inference(trunk_name, size, scales):
    model = Baseline(trunk_name).to(DEVICE).eval()
    image = _make_noise((*size, 3))

    @_create_baseline_autocast()
    def run_inference():
        return model.predict(image, scales)

    return run_inference


def _build_baseline_step(trunk_name, batch_size, size):
    model = Baseline(trunk_name).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, weight_decay=1e-4)
    scaler = torch.amp.GradScaler(DEVICE, enabled=ON_GPU)
    images = torch.tensor(_make_noise((batch_size, 3, *size)))
    labels = torch.tensor(_make_noise((batch_size, *size)) % 19)

    def run_step():
        with _create_baseline_autocast():
            losses = model.losses(images.to(DEVICE).float(), labels.to(DEVICE))
        scaler.scale(sum(losses.values())).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return run_step


def _build_weight_writer(config_name, path):
    from detectron2.modeling import build_model

    from afa_d2 import get_config

    return lambda: torch.save({"model": build_model(get_config(config_name)).state_dict()}, path)


@contextmanager
def _create_random_weights(config_name):
    """Yield the path of a temporary checkpoint, which a subprocess writes."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.pth")
        measure_in_subprocess(_build_weight_writer, config_name, path, repeats=0)
        yield path


def _build_afa_inference(config_name, size, opts, use_compile=False):
    from detectron2.engine import DefaultPredictor

    from afa_d2 import get_config

    predictor = DefaultPredictor(get_config(config_name, opts))
    if use_compile:
        from afa_d2.modeling.acceleration.compilation import compile_parts

        compile_parts(predictor.model.network, predictor.model.device)
    return partial(predictor, _make_noise((*size, 3)))


def _build_afa_step(config_name, batch_size, size, opts):
    """The training step of ``train_net.py``. `benchmarks.data` times its prefetched loading."""
    from detectron2.modeling import build_model

    from afa_d2 import get_config
    from afa_d2.tools.benchmark import build_random_workload

    cfg = get_config(config_name, opts)
    return build_random_workload(cfg, build_model(cfg), batch_size, size, train=True)


def _build_deeplab_inference(size):
    """Detectron2's DeepLabV3+ with R-103, as in its Cityscapes config."""
    from detectron2.config import get_cfg
    from detectron2.engine import DefaultPredictor
    from detectron2.projects.deeplab import add_deeplab_config

    cfg = get_cfg()
    add_deeplab_config(cfg)
    cfg.MODEL.update(DEVICE=DEVICE, META_ARCHITECTURE="SemanticSegmentor")
    cfg.MODEL.BACKBONE.update(NAME="build_resnet_deeplab_backbone", FREEZE_AT=0)
    cfg.MODEL.RESNETS.update(
        DEPTH=101,
        NORM="BN",
        OUT_FEATURES=["res2", "res5"],
        STRIDE_IN_1X1=False,
        RES5_DILATION=2,
        RES5_MULTI_GRID=[1, 2, 4],
        STEM_OUT_CHANNELS=128,
    )
    cfg.MODEL.SEM_SEG_HEAD.update(
        NAME="DeepLabV3PlusHead",
        IN_FEATURES=["res2", "res5"],
        NORM="BN",
        CONVS_DIM=256,
        NUM_CLASSES=19,
        PROJECT_FEATURES=["res2"],
        PROJECT_CHANNELS=[48],
    )
    cfg.INPUT.MIN_SIZE_TEST = 0
    return partial(DefaultPredictor(cfg), _make_noise((*size, 3)))


def _print_measurement(title, measurement, baseline=None):
    row = f"{title:30}{measurement.seconds:8.2f} s{measurement.peak_gb:7.2f} GB"
    row += f"{measurement.startup_seconds:8.1f} s to start"
    if baseline:
        row += f"{baseline.seconds / measurement.seconds:6.1f}× as fast"
        row += f"{measurement.peak_gb / baseline.peak_gb:6.2f} of the memory"
    print(row, flush=True)


def compare_inference(size, scales, repeats):
    """Compare DLA-X-102 inference with the baseline.

    Args:
        size: (height, width) of the image.
        scales: the value of ``TEST.SCALES``.
        repeats: the number of timed calls after the first.
    """
    measure = partial(measure_in_subprocess, repeats=repeats)
    print(f"\nDLA-X-102, {size[0]}×{size[1]}, scales {scales}")
    baseline = measure(_build_baseline_inference, "dla102x", size, scales)
    _print_measurement("baseline", baseline)

    def benchmark_afa(title, config_name, extra_opts=()):
        with _create_random_weights(config_name) as weights:
            opts = ["MODEL.WEIGHTS", weights, "TEST.SCALES", scales, "TEST.FLIP", False]
            measurement = measure(_build_afa_inference, config_name, size, [*opts, *extra_opts])
        _print_measurement(title, measurement, baseline)

    for title, opts in PRECISION_OPTS.items():
        benchmark_afa(title, DLA102X_CONFIG, opts)
    if len(scales) > 1:
        outer_scales = [scales[0], scales[-1]]
        title = f"default, at {outer_scales} only"
        benchmark_afa(title, DLA102X_CONFIG, ["TEST.SCALES", outer_scales])
    else:
        benchmark_afa("lite DLA-34", "cityscapes/afa_lite_dla34.yaml")
        deeplab = measure(_build_deeplab_inference, size)
        _print_measurement("Detectron2's DeepLabV3+", deeplab, baseline)


def compare_training(batch_size, size):
    """Compare a DLA-34 training step with the baseline.

    Args:
        batch_size: the number of images in the step.
        size: (height, width) of each image.
    """
    measure = partial(measure_in_subprocess, repeats=2)
    print(f"\nTraining step, DLA-34, {batch_size} images of {size[0]}×{size[1]}")
    baseline = measure(_build_baseline_step, "dla34", batch_size, size)
    _print_measurement("baseline", baseline)
    for title, opts in {**PRECISION_OPTS, "checkpointing": CHECKPOINTING_OPTS}.items():
        measurement = measure(_build_afa_step, DLA34_CONFIG, batch_size, size, opts)
        _print_measurement(title, measurement, baseline)


def compare_compiled():
    """Compare ``MODEL.COMPILE`` with afa_d2's default. Compilation counts as startup time."""
    size = (1024, 2048) if ON_GPU else (640, 1152)
    print(f"\nMODEL.COMPILE: DLA-X-102, {size[0]}×{size[1]}, one scale")
    with _create_random_weights(DLA102X_CONFIG) as weights:
        opts = ["MODEL.WEIGHTS", weights, "TEST.SCALES", [1.0], "TEST.FLIP", False]
        build_inference = partial(_build_afa_inference, DLA102X_CONFIG, size, opts)
        default = measure_in_subprocess(build_inference)
        _print_measurement("default", default)
        compiled = measure_in_subprocess(partial(build_inference, use_compile=True))
        _print_measurement("compiled", compiled, default)
    if ON_GPU:
        print("\nMODEL.COMPILE: a training step, DLA-34, 2 images of 1024×1024")
        build_step = partial(_build_afa_step, DLA34_CONFIG, 2, (1024, 1024))
        default = measure_in_subprocess(build_step, [])
        _print_measurement("default", default)
        compiled = measure_in_subprocess(build_step, ["MODEL.COMPILE", True])
        _print_measurement("compiled", compiled, default)


def measure_recipe_memory():
    print("\nThe Cityscapes recipe's step: DLA-X-102, one image of 1024×2048")
    build_step = partial(_build_afa_step, DLA102X_CONFIG, 1, (1024, 2048))
    for title, opts in {"default": [], "checkpointing": CHECKPOINTING_OPTS}.items():
        measurement = measure_in_subprocess(build_step, opts, repeats=3 if ON_GPU else 0)
        _print_measurement(title, measurement)


def measure_convolution_throughput():
    print("\nPeak convolution throughput: 3×3, 256 channels, 128×256")
    for dtype in (torch.bfloat16, torch.float32):
        conv = torch.nn.Conv2d(256, 256, 3, padding=1).requires_grad_(False)
        conv.to(DEVICE, dtype, memory_format=torch.channels_last)
        x = torch.randn(1, 128, 256, 256).to(DEVICE, dtype).permute(0, 3, 1, 2)
        seconds = min(measure_seconds(partial(conv, x)) for _ in range(20))
        print(f"{dtype}: {128 * 256 * conv.weight.numel() / seconds / 1e9:.0f} GMAC/s")


CASES = {
    "one-scale": partial(compare_inference, (1024, 2048), [1.0], repeats=2),
    "medium": partial(compare_inference, (640, 1152), [1.0], repeats=3),
    "small": partial(compare_inference, (360, 480), [1.0], repeats=5),
    # On a CPU one call takes minutes, so the first call's overhead is negligible.
    "five-scales": partial(compare_inference, (1024, 2048), FIVE_SCALES, 3 if ON_GPU else 0),
    "five-small": partial(compare_inference, (384, 768), FIVE_SCALES, 1 if ON_GPU else 0),
    "compiled": compare_compiled,
    "training": partial(compare_training, 2, (1024, 1024) if ON_GPU else (512, 768)),
    "recipe": measure_recipe_memory,
    "floor": measure_convolution_throughput,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; default: all")
    args = parser.parse_args()
    print(describe_hardware())
    for case in args.cases or CASES:
        CASES[case]()


if __name__ == "__main__":
    main()
