"""Distributed training and evaluation with two processes and the gloo backend."""

import os
import runpy
import signal
import subprocess
import sys

import pytest
import torch

from afa_d2.checkpoint.format import read_checkpoint
from afa_d2.losses import softmax_loss

from ..helpers import (
    HYBRID,
    ROOT,
    find_free_port,
    make_softmax_inputs,
    read_validation_scores,
    run_cli,
    wait_for_file,
)

CPU_VARIABLES = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
FLOAT64_PATCH = """
    @classmethod
    def build_model(cls, cfg):
        return super().build_model(cfg).double()

def main"""
# One SGD step at learning rate 1, so that the weight change equals the negative gradient.
SINGLE_STEP_OPTS = [
    *("SOLVER.OPTIMIZER", "SGD", "SOLVER.BASE_LR", 1.0, "SOLVER.WARMUP_ITERS", 0),
    *("SOLVER.MAX_ITER", 1, "MODEL.SEM_SEG_HEAD.DROPOUT", 0.0, "MODEL.NECK.CHANNEL_NORM", "batch"),
]


def build_two_rank_command(launcher, script=ROOT / "train_net.py"):
    if launcher == "torchrun":
        options = ["--master-port", str(find_free_port()), "--nproc-per-node", "2"]
        return [*TORCHRUN, *options, script]
    return [sys.executable, ROOT / "train_net.py", "--num-gpus", "2"]


def run_on_cpu(command):
    subprocess.run(command, env={**os.environ, **CPU_VARIABLES}, check=True, timeout=300)


@pytest.mark.slow
@pytest.mark.parametrize(
    "batch_size, accumulation_steps", [(2, 1), (8, 2)], ids=["one image per rank", "accumulated"]
)
def test_two_ranks_compute_same_gradient_as_one_rank(
    build_train_arguments, tmp_path, monkeypatch, batch_size, accumulation_steps
):
    opts = [
        *SINGLE_STEP_OPTS,
        "SOLVER.IMS_PER_BATCH",
        batch_size,
        "SOLVER.ACCUMULATION_STEPS",
        accumulation_steps,
    ]
    # At batch size 2, the channel norm amplifies float32 rounding error to as much as 20% of the
    # gradient, at any world size. Float64 removes that error from the comparison.
    script = tmp_path / "train_net.py"
    script.write_text((ROOT / "train_net.py").read_text().replace("\n\ndef main", FLOAT64_PATCH))
    run_on_cpu(
        [
            *build_two_rank_command("torchrun", script),
            *build_train_arguments(tmp_path / "two", *opts),
        ]
    )
    for name, extra_opts in [("one", []), ("start", ["SOLVER.BASE_LR", 0.0])]:
        monkeypatch.setattr(
            sys, "argv", ["", *build_train_arguments(tmp_path / name, *opts, *extra_opts)]
        )
        runpy.run_path(str(script), run_name="__main__")
    initial_state, one_rank_state, two_rank_state = (
        torch.load(tmp_path / name / "model_final.pth")["model"] for name in ("start", "one", "two")
    )
    running_keys = [key for key in one_rank_state if "running" in key]
    torch.testing.assert_close(
        *([x[key] for key in running_keys] for x in (two_rank_state, one_rank_state)),
        rtol=1e-3,
        atol=1e-4,
    )
    expected, actual = (
        torch.cat(
            [
                (x[key] - initial_state[key]).flatten()
                for key in one_rank_state
                if key not in running_keys
            ]
        )
        for x in (one_rank_state, two_rank_state)
    )
    assert expected.norm() > 1
    assert (actual - expected).norm() < 1e-4 * expected.norm()


def compute_softmax_loss_on_rank(rank, port, cases, results):
    address = f"tcp://127.0.0.1:{port}"
    torch.distributed.init_process_group("gloo", address, world_size=2, rank=rank)
    for (logits, *targets), (value, gradient) in zip(cases, results, strict=True):
        local_logits = logits[rank : rank + 1].clone().requires_grad_()
        loss = softmax_loss(local_logits, *(x[rank : rank + 1] for x in targets), 1.0, 1.0, 1.6)
        value[rank], gradient[rank] = (
            loss.detach(),
            torch.autograd.grad(loss, local_logits)[0][0] / 2,
        )
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_ohem_and_dice_over_two_ranks_equal_full_batch_loss():
    cases = [
        make_softmax_inputs(2, 4, 16, 16, margin) for margin in (0, 9)
    ]  # many and few hard pixels
    results = [(torch.zeros(2), torch.zeros(2, 4, 16, 16)) for _ in cases]
    torch.multiprocessing.spawn(compute_softmax_loss_on_rank, (find_free_port(), cases, results), 2)
    for (logits, *targets), (value, gradient) in zip(cases, results, strict=True):
        loss = softmax_loss(logits.requires_grad_(), *targets, 1.0, 1.0, 1.6)
        torch.testing.assert_close(value, loss.expand(2))
        torch.testing.assert_close(gradient, torch.autograd.grad(loss, logits)[0])


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "launch"])
def test_evaluation_on_two_ranks_matches_one_rank(
    build_train_arguments, trained_run_directory, tmp_path, launcher
):
    arguments = build_train_arguments(
        tmp_path, "--eval-only", "MODEL.WEIGHTS", trained_run_directory / "model_final.pth"
    )
    run_on_cpu([*build_two_rank_command(launcher), *arguments])
    assert read_validation_scores(tmp_path) == pytest.approx(
        read_validation_scores(trained_run_directory), abs=1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "launch"])
def test_run_resumes_across_world_sizes(build_train_arguments, tmp_path, launcher):
    arguments = build_train_arguments(tmp_path, "--resume", "SOLVER.CHECKPOINT_PERIOD", 4)
    run_cli("train", *arguments)
    long_run_command = [*build_two_rank_command(launcher), *arguments, "SOLVER.MAX_ITER", "100000"]
    with subprocess.Popen(long_run_command, env={**os.environ, **CPU_VARIABLES}) as process:
        try:
            wait_for_file(tmp_path / "model_0000003.pth", process)
        finally:
            process.send_signal(signal.SIGTERM)
    log = (tmp_path / "log.txt").read_text()
    assert process.returncode and "over 2 processes" in log and "Stopped by SIGTERM" in log
    last_checkpoint = max(tmp_path.glob("model_0*.pth"))
    iteration_count = torch.load(last_checkpoint)["updates"]
    run_cli("train", *arguments, "SOLVER.MAX_ITER", iteration_count + 1)
    assert f"Resumed from {last_checkpoint}" in (tmp_path / "log.txt").read_text()
    assert torch.load(tmp_path / "model_final.pth")["updates"] == iteration_count + 1


@pytest.mark.slow
def test_training_on_two_machines(build_train_arguments, tmp_path):
    command = [sys.executable, ROOT / "train_net.py", *build_train_arguments(tmp_path)]
    command += ["--num-machines", "2", "--dist-url", f"tcp://127.0.0.1:{find_free_port()}"]
    with subprocess.Popen(
        [*command, "--machine-rank", "1"], env={**os.environ, **CPU_VARIABLES}
    ) as second_machine:
        run_on_cpu([*command, "--machine-rank", "0"])
    assert (
        second_machine.returncode == 0 and "over 2 processes" in (tmp_path / "log.txt").read_text()
    )


@pytest.mark.slow
def test_two_ranks_agree_on_time_budget_schedule(shapes_dataset, tmp_path):
    opts = ["MODEL.WEIGHTS", "", *HYBRID, "MODEL.NECK.WIDTHS", [8, 8]]
    run_on_cpu(
        [
            *build_two_rank_command("torchrun"),
            shapes_dataset,
            "--output",
            tmp_path,
            "--minutes",
            "0.1",
            *map(str, opts),
        ]
    )
    checkpoint = read_checkpoint(tmp_path / "model_final.pth")
    assert checkpoint.content["updates"] == checkpoint.config().SOLVER.MAX_ITER
    assert checkpoint.config().SOLVER.IMS_PER_BATCH == 2 * 12
    assert "Worst validation images" in (tmp_path / "report.html").read_text()
    assert checkpoint.config().SOLVER.MAX_ITER_ESTIMATES[-1][1] == checkpoint.content["updates"]
