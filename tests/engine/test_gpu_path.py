"""The CUDA code path, simulated on the meta device and the CPU."""

import copy
import os
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from detectron2.modeling import build_model
from torch import nn
from torch.nn.modules._functions import SyncBatchNorm

from afa_d2 import get_config
from afa_d2.engine.train_step import TrainStep
from afa_d2.inference.predictor import Predictor
from afa_d2.layers import BatchNorm, sync_batch_norm
from afa_d2.solver.build import build_optimizer
from benchmarks.baseline import Baseline

from ..helpers import (
    ROOT,
    TWO_CLASSES,
    build_tiny_config,
    find_free_port,
    list_distinct_model_configs,
    make_random_batch,
)
from ..simulated_cuda import simulate_cuda


def build_meta_model(name, *opts):
    cfg = get_config(name, [*TWO_CLASSES, "MODEL.DEVICE", "meta", *opts])
    with torch.device("meta"):
        return cfg, build_model(cfg)


def simulate_train_step(cfg, model, precision, world_size, size=(128, 192)):
    cfg.MODEL.PRECISION = model.train_precision = precision
    with simulate_cuda(world_size) as log:
        train_step = TrainStep(cfg, model, build_optimizer(cfg, model))
        log.operations.clear()
        train_step.step([make_random_batch(1 if world_size > 1 else 2, *size, classes=2)])
    return log


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, opts",
    [
        *((name, []) for name in list_distinct_model_configs()),
        ("cityscapes/afa_hrnet_w48.yaml", ["MODEL.NECK.MULTIPLE_FUSION", "paper"]),
        ("camvid/afa_lite_r18.yaml", ["MODEL.SEM_SEG_HEAD.NORM", "GN"]),
    ],
)
def test_every_model_trains_and_predicts_under_simulated_cuda(name, opts):
    cfg, model = build_meta_model(name, *opts)
    for precision, world_size in [("bfloat16", 1), ("float16", 8)]:
        log = simulate_train_step(cfg, model, precision, world_size)
        assert (log.errors, +log.syncs) == (set(), {"tolist": 1})
        norm_call_count = log.operations[
            "native_batch_norm" if world_size == 1 else "batch_norm_stats"
        ]
        assert (
            norm_call_count
            >= sum(isinstance(x, BatchNorm) and x.training for x in model.modules())
            > 5
        )
    model.eval().precision = "bfloat16"
    with simulate_cuda() as log, torch.no_grad():
        output = model.predict(torch.zeros(1, 3, 64, 64), (64, 64), [1.0], flip=False)
    assert (log.errors, +log.syncs, output.dtype) == (set(), {}, torch.float32)


@pytest.mark.parametrize(
    "operation, message",
    [
        (lambda x: F.avg_pool2d(x, 4, padding=2), "misplaced"),
        (lambda x: F.interpolate(x.half(), scale_factor=4, mode="bilinear"), "16 bits"),
        (lambda x: x + torch.ones(8), "devices"),
        (lambda x: x.lerp(x.half(), x), "types"),
    ],
)
def test_simulation_detects_each_error(operation, message):
    x = torch.zeros(1, 2, 8, 8, device="meta", requires_grad=True)
    with simulate_cuda() as log, suppress(RuntimeError):
        operation(x).sum().backward()
    assert any(message in error for error in log.errors)


def apply_sync_batch_norm(norm, x):
    """Run `nn.SyncBatchNorm` without its host synchronization, which favours the baseline."""
    norm.num_batches_tracked += 1
    group = SimpleNamespace(_get_backend_name=lambda: "nccl")
    state = norm.weight, norm.bias, norm.running_mean, norm.running_var
    with patch.multiple(torch.cuda, is_available=lambda: 1, is_current_stream_capturing=lambda: 1):
        return SyncBatchNorm.apply(x, *state, norm.eps, norm.momentum, group, 8)


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [1, 8])
def test_train_step_launches_at_most_20_percent_more_kernels_than_baseline(world_size, monkeypatch):
    if world_size > 1:
        monkeypatch.setattr(nn.BatchNorm2d, "forward", apply_sync_batch_norm)
    with torch.device("meta"):
        baseline = Baseline("dla102x")
        images = torch.zeros(1 if world_size > 1 else 2, 3, 1024, 2048)
    with simulate_cuda(world_size) as baseline_log:
        with torch.autocast("meta", torch.float16):
            losses = baseline.losses(images, images[:, 0].byte())
        sum(losses.values()).backward()
    # Only afa_d2's count includes the optimizer step and loss scaling.
    cfg, model = build_meta_model(
        "cityscapes/afa_dla102x.yaml", "MODEL.SEM_SEG_HEAD.NUM_CLASSES", 19
    )
    afa_log = simulate_train_step(cfg, model, "float16", world_size, (1024, 2048))
    assert afa_log.operations.total() <= 1.2 * baseline_log.operations.total()


def expand_spatially(x):
    return x[:, None, None]


def gather_statistics(x, means, inverse_stds, running_mean, running_var, momentum, eps, counts):
    weights = counts[:, None] / counts.sum()
    mean = (weights * means).sum(0)
    variance = (weights * (inverse_stds**-2 - eps + (means - mean) ** 2)).sum(0)
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance * counts.sum() / (counts.sum() - 1), momentum)
    return mean, (variance + eps).rsqrt()


def reduce_gradient(grad_output, x, mean, inverse_std, *_):
    sum_dy, sum_dy_xmu = (
        grad_output.sum((0, 2, 3)),
        (grad_output * (x - expand_spatially(mean))).sum((0, 2, 3)),
    )
    return sum_dy, sum_dy_xmu, sum_dy_xmu * inverse_std, sum_dy


def compute_input_gradient(grad_output, x, mean, inverse_std, weight, sum_dy, sum_dy_xmu, counts):
    correction = (x - expand_spatially(mean)) * expand_spatially(
        inverse_std**2 * sum_dy_xmu
    ) + expand_spatially(sum_dy)
    return (grad_output - correction / counts.sum()) * expand_spatially(inverse_std * weight)


# Reference implementations of the CUDA-only batch norm kernels.
REFERENCE_KERNELS = {
    "batch_norm_stats": lambda x, eps: (x.mean((0, 2, 3)), (x.var((0, 2, 3), False) + eps).rsqrt()),
    "batch_norm_gather_stats_with_counts": gather_statistics,
    "batch_norm_elemt": lambda x, w, b, m, s, _: (
        (x - expand_spatially(m)) * expand_spatially(s * w) + expand_spatially(b)
    ),
    "batch_norm_backward_reduce": reduce_gradient,
    "batch_norm_backward_elemt": compute_input_gradient,
}


def check_batch_norm_on_rank(rank, port):
    torch.manual_seed(0)
    x, grad_output = torch.randn(2, 3, 4, 5, 6).double()
    reference_norm = nn.BatchNorm2d(4).double()
    nn.init.normal_(reference_norm.weight)
    initial_state = copy.deepcopy(reference_norm.state_dict())
    expected = reference_norm(x.requires_grad_())
    grad_x, grad_weight = torch.autograd.grad(expected, [x, reference_norm.weight], grad_output)
    for world_size, local in [(1, slice(None)), (2, slice(1) if rank else slice(1, None))]:
        if world_size > 1:
            torch.distributed.init_process_group(
                "gloo", f"tcp://127.0.0.1:{port}", world_size=2, rank=rank
            )
        for function in (sync_batch_norm._GpuSyncBatchNorm, sync_batch_norm._CpuSyncBatchNorm):
            (norm := BatchNorm(4).double()).load_state_dict(initial_state)
            with patch.multiple(torch, **REFERENCE_KERNELS):
                actual = function.apply(x[local], norm.weight, norm.bias, norm)
                recomputed = actual.grad_fn.recompute_output(actual.grad_fn)
                gradients = torch.autograd.grad(actual, [x, norm.weight], grad_output[local])
            if world_size > 1:
                torch.distributed.all_reduce(gradients[1])
            torch.testing.assert_close(
                [actual, recomputed, gradients[0][local], gradients[1], norm.running_var],
                [
                    expected[local],
                    expected[local],
                    grad_x[local],
                    grad_weight,
                    reference_norm.running_var,
                ],
            )
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_sync_batch_norm_matches_full_batch_on_one_rank_and_two_uneven_ranks():
    torch.multiprocessing.spawn(check_batch_norm_on_rank, (find_free_port(),), 2)


def test_overflow_in_first_step_leaves_weights_and_sgd_momentum_unchanged():
    model = nn.Sequential(nn.Linear(300, 300))
    optimizer = build_optimizer(build_tiny_config("SOLVER.OPTIMIZER", "SGD"), model)
    scaler, before = torch.amp.GradScaler("cpu"), copy.deepcopy(model.state_dict())
    scaler.scale(model(torch.full((300,), torch.inf)).sum()).backward()
    scaler.step(optimizer)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(state["momentum_buffer"].any() for state in optimizer.state.values())


def test_tile_size_depends_on_gpu_memory(monkeypatch):
    model = SimpleNamespace(device=torch.device("cuda"), pixel_mean=[0] * 3)
    predictor = Predictor(get_config("cityscapes/afa_dla102x.yaml"), model, range(19))
    tile_sizes = {}
    for gigabytes in (4, 80):
        properties = SimpleNamespace(total_memory=gigabytes * 1e9)
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda _, properties=properties: properties
        )
        tile_sizes[gigabytes] = (
            predictor.compute_tile_size(1024, 2048),
            predictor.compute_tile_size(4000, 4000),
        )
    assert tile_sizes == {4: (512, 512), 80: (2048, 4000)}


@pytest.mark.slow
def test_gpu_check_requires_gpu_unless_rehearsing(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check"]
    options = {"cwd": ROOT, "capture_output": True, "text": True}
    without_gpu = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, **options)
    assert without_gpu.returncode == 1 and "BUILD=cuda" in without_gpu.stderr
    rehearsal = subprocess.run([*command, "--rehearse"], **options)
    assert rehearsal.returncode == 0, rehearsal.stdout + rehearsal.stderr
    assert "FAILED" not in rehearsal.stdout and rehearsal.stdout.count(" ok") == 5
