"""``make gpu-check``: compare GPU with CPU results, train and resume on the GPU, and time it.

Requires no dataset or download. ``--rehearse`` runs the checks on the CPU with a small model.
"""

import argparse
import copy
import json
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from detectron2.modeling import build_model

from afa_d2 import get_config
from afa_d2.engine.train_step import TrainStep
from afa_d2.solver.build import build_optimizer
from afa_d2.tools.demo import draw_scene, write_dataset

from . import network
from .timing import describe_hardware

# Together these models cover every loss, norm, fusion node family and upsampling method.
MODEL_OPTS = {
    "cityscapes/afa_dla34.yaml": ["MODEL.NECK.CHANNEL_NORM", "none"],
    "camvid/afa_r18.yaml": [],
    "cityscapes/bpnet_s3_w32.yaml": ["MODEL.NECK.DROPOUT", 0],
    "cityscapes/afa_hrnet_w48.yaml": [
        "MODEL.BACKBONE.TRUNK", "hrnet_w18_small",
        "MODEL.NECK.MULTIPLE_FUSION", "paper",
        "MODEL.NECK.CHANNEL_NORM", "none",
    ],
}  # fmt: skip
COMMON_OPTS = [
    "MODEL.WEIGHTS", "",
    "MODEL.SEM_SEG_HEAD.NUM_CLASSES", 4,
    "MODEL.SEM_SEG_HEAD.DROPOUT", 0,
    "TEST.SCALES", [0.5, 1.0],
    "SOLVER.OPTIMIZER", "AdamW",
    "SOLVER.BASE_LR", 1e-3,
]  # fmt: skip
REHEARSAL_OPTS = [
    "MODEL.BACKBONE.TRUNK", "test_resnet",
    "MODEL.SEM_SEG_HEAD.CONVS_DIM", 16,
    "MODEL.SEM_SEG_HEAD.COMMON_STRIDE", 8,
    "MODEL.NECK.CHANNEL_NORM", "none",
]  # fmt: skip
# Bounds on the relative error. The weight gradient has the loosest, because rounding changes the
# sign of some ReLU inputs.
TOLERANCES = {
    "float32": {"output": 1e-3, "losses": 1e-3, "logit_gradient": 5e-3, "weight_gradient": 5e-2},
    "float16": {"output": 1e-2, "losses": 1e-2, "logit_gradient": 3e-2, "weight_gradient": 0.25},
    "bfloat16": {"output": 5e-2, "losses": 3e-2, "logit_gradient": 0.15, "weight_gradient": 0.5},
}
LOSS_SCALE = 1024
SIGTERM_EXIT_CODE = 143
failed_checks = []


def _report_check(title, passed, details):
    print(f"{title:58}{details}  {'ok' if passed else 'FAILED'}", flush=True)
    if not passed:
        failed_checks.append(title)


def _make_batch(image_size):
    rng = np.random.default_rng(0)
    pairs = [map(torch.from_numpy, draw_scene(rng, image_size)) for _ in range(4)]
    return [{"image": image.permute(2, 0, 1), "sem_seg": labels} for image, labels in pairs]


def _compute_results(model, batch, device, precision):
    """Return a float32 CPU tensor for each quantity in `TOLERANCES`."""
    model = copy.deepcopy(model).to(device)
    model.precision = model.train_precision = precision
    with torch.no_grad():
        output = model.eval()(batch[:1])[0]["sem_seg"]
    logits = []
    model.sem_seg_head.classifier.register_forward_hook(lambda _, __, x: logits.append(x))
    losses = torch.stack(list(model.train()(batch).values()))
    logit_gradient, *weight_gradients = torch.autograd.grad(
        LOSS_SCALE * losses.sum(), [logits[-1], *model.parameters()]
    )
    results = {
        "output": output,
        "losses": losses,
        "logit_gradient": logit_gradient,
        "weight_gradient": torch.cat([x.flatten() for x in weight_gradients]),
    }
    return {name: x.detach().float().cpu() for name, x in results.items()}


def _count_host_syncs(train_step, batch):
    pinned_batch = [{key: x.pin_memory() for key, x in inputs.items()} for inputs in batch]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        train_step.step([pinned_batch])
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def check_numerics(config_name, opts, device, image_size):
    """Compare outputs, losses and gradients in each precision with float32 on the CPU.

    Args:
        config_name: a packaged config.
        opts: overrides that are applied after `COMMON_OPTS`.
        device: "cuda" or "cpu". On "cuda", host synchronizations are counted too.
        image_size: the height and width of the generated images.
    """
    opts = [*COMMON_OPTS, *opts, "MODEL.DEVICE", device, "MODEL.PRECISION", "float32"]
    cfg = get_config(config_name, opts)
    torch.manual_seed(0)
    model = build_model(cfg)
    batch = _make_batch(image_size)
    train_step = TrainStep(cfg, model, build_optimizer(cfg, model))
    for _ in range(30):  # lets the running statistics converge
        train_step.step([batch])
    expected = _compute_results(model, batch, "cpu", "float32")
    for precision, tolerances in TOLERANCES.items():
        actual = _compute_results(model, batch, device, precision)
        errors = {name: float((actual[name] - x).norm() / x.norm()) for name, x in expected.items()}
        passed = all(errors[name] < tolerance for name, tolerance in tolerances.items())
        details = "  ".join(f"{error:.1e}" for error in errors.values())
        _report_check(f"{config_name} in {precision}", passed, details)
    if device == "cuda":
        sync_count = _count_host_syncs(train_step, batch)
        _report_check(f"{config_name}, host syncs per iteration", sync_count <= 1, sync_count)


def check_training(world_size, opts, max_iter, min_miou):
    """Train on the demo dataset, send SIGTERM after the first checkpoint, and resume.

    Args:
        world_size: the value of ``--num-gpus``.
        opts: overrides for ``folder/demo.yaml``.
        max_iter: the value of ``SOLVER.MAX_ITER``.
        min_miou: the validation mIoU that the resumed run must exceed.
    """
    with tempfile.TemporaryDirectory() as directory:
        run_directory = Path(directory)
        write_dataset(run_directory / "data", train=48, val=8)
        command = [sys.executable, Path(__file__).parents[1] / "train_net.py", "--resume"]
        command += ["--num-gpus", world_size, "--config-file", "folder/demo.yaml", *opts]
        command += ["DATASETS.FOLDER", run_directory / "data", "OUTPUT_DIR", run_directory]
        command += ["SOLVER.MAX_ITER", max_iter, "SOLVER.CHECKPOINT_PERIOD", max_iter // 4]
        command = list(map(str, command))
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and not list(run_directory.glob("model_0*.pth")):
                time.sleep(0.01)
            process.terminate()
        has_stopped = process.returncode == SIGTERM_EXIT_CODE
        _report_check(f"{world_size} ranks stop at SIGTERM", has_stopped, process.returncode)

        exit_code = subprocess.call(command, stdout=subprocess.DEVNULL)
        has_resumed = exit_code == 0 and "Resumed from" in (run_directory / "log.txt").read_text()
        scores_path = run_directory / "inference/afa_folder_val/scores.json"
        miou = json.loads(scores_path.read_text())["mIoU"] if has_resumed else 0
    _report_check(f"{world_size} ranks resume and converge", miou > min_miou, f"mIoU {miou:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    start = time.monotonic()
    if not (args.rehearse or torch.cuda.is_available()):
        sys.exit(
            "error: torch.cuda.is_available() is False. "
            "Run this on a machine with a GPU, after `make setup BUILD=cuda`."
        )
    print(describe_hardware())

    print("\nRelative errors against the CPU in float32: output, losses, two gradients")
    torch.backends.cudnn.allow_tf32 = False  # TF32 has float16's mantissa
    if args.rehearse:
        check_numerics("cityscapes/afa_dla34.yaml", REHEARSAL_OPTS, "cpu", image_size=64)
    else:
        for config_name, opts in MODEL_OPTS.items():
            check_numerics(config_name, opts, "cuda", image_size=128)

    print("\nTraining the demo")
    if args.rehearse:
        opts = [*REHEARSAL_OPTS, "MODEL.DEVICE", "cpu"]
        check_training(world_size=1, opts=opts, max_iter=60, min_miou=40)
    else:
        world_size = min(torch.cuda.device_count(), 2)
        check_training(world_size, opts=[], max_iter=200, min_miou=80)
        for case in ("one-scale", "training", "recipe", "compiled"):
            try:
                network.CASES[case]()
            except torch.OutOfMemoryError:
                print(f"Out of GPU memory; skipping the rest of case {case}.")
    print(f"\n{len(failed_checks)} checks failed, in {time.monotonic() - start:.0f} s.")
    sys.exit(1 if failed_checks else 0)


if __name__ == "__main__":
    main()
