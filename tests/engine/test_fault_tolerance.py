"""Recovery from signals, full disks, corrupt checkpoints and divergence."""

import shutil
import signal
import subprocess
import sys

import pytest
import torch
from detectron2.engine import DefaultPredictor

import afa_d2
from afa_d2.engine.train_step import TrainStep

from ..helpers import ROOT, limit_file_size, run_cli, wait_for_file

SCHEDULE_OPTS = [
    *("SOLVER.MAX_ITER", 12, "SOLVER.CHECKPOINT_PERIOD", 3, "TEST.EVAL_PERIOD", 4),
    *("DATALOADER.CLASS_UNIFORM.FRACTION", 1.0, "DATALOADER.CLASS_UNIFORM.TILE", 32),
]
# Kills the process when half of the second checkpoint has been written.
KILL_DURING_SAVE_SCRIPT = """
import os, signal, sys, torch
from afa_d2.cli import main
save = torch.save
def save_and_kill(content, file):
    save(content, file)
    if content["updates"] == 6:
        file.truncate(file.tell() // 2)
        os.kill(os.getpid(), signal.SIGKILL)
torch.save = save_and_kill
main(["train", *sys.argv[1:]])
"""


@pytest.fixture(scope="module")
def reference_run(build_train_arguments, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("uninterrupted")
    run_cli("train", *build_train_arguments(output_directory, *SCHEDULE_OPTS))
    return output_directory


def assert_same_run(actual, expected):
    for name, keys in [("model_final.pth", ["model"]), ("model_best.pth", ["model", "score"])]:
        actual_values, expected_values = (
            [torch.load(run_directory / name)[key] for key in keys]
            for run_directory in (actual, expected)
        )
        torch.testing.assert_close(actual_values, expected_values, rtol=0, atol=0)


@pytest.mark.slow
def test_run_killed_during_save_resumes_exactly(build_train_arguments, tmp_path, reference_run):
    arguments = build_train_arguments(tmp_path, *SCHEDULE_OPTS)
    process = subprocess.run(
        [sys.executable, "-c", KILL_DURING_SAVE_SCRIPT, *arguments], capture_output=True
    )
    assert process.returncode == -signal.SIGKILL and b"Traceback" not in process.stderr
    run_cli("train", "--resume", *arguments, "SEED", -1)
    assert f"Resumed from {tmp_path / 'model_0000003.pth'}" in (tmp_path / "log.txt").read_text()
    assert not list(tmp_path.glob(".afa_d2/partial*"))
    assert_same_run(tmp_path, reference_run)


@pytest.mark.slow
@pytest.mark.parametrize(
    "signal_number, exit_code", [(signal.SIGTERM, 143), (signal.SIGINT, 130), (signal.SIGKILL, -9)]
)
def test_signalled_run_resumes_exactly(
    build_train_arguments, tmp_path, reference_run, signal_number, exit_code
):
    arguments = build_train_arguments(tmp_path, *SCHEDULE_OPTS)
    with subprocess.Popen([sys.executable, ROOT / "train_net.py", *arguments]) as process:
        wait_for_file(tmp_path / "model_0000002.pth", process)
        process.send_signal(signal_number)
    assert process.returncode == exit_code
    run_cli("train", "--resume", *arguments)
    assert_same_run(tmp_path, reference_run)


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_saves_checkpoint_after_current_iteration(
    build_train_arguments, tmp_path, monkeypatch, signal_number
):
    original_step = TrainStep.step

    def step_with_signal(self, *args):
        if self.iteration == 4:
            signal.raise_signal(signal_number)
        return original_step(self, *args)

    monkeypatch.setattr(TrainStep, "step", step_with_signal)
    with pytest.raises(SystemExit, match=str(128 + signal_number)):
        run_cli("train", *build_train_arguments(tmp_path, "SOLVER.MAX_ITER", 100))
    assert [path.name for path in tmp_path.glob("*.pth")] == ["model_0000004.pth"]


@pytest.fixture
def interrupted_run(reference_run, tmp_path):
    """A copy of the run as it was after nine iterations."""
    run_directory = shutil.copytree(reference_run, tmp_path / "run")
    (run_directory / "model_final.pth").unlink()
    return run_directory


@pytest.mark.slow
def test_full_disk_preserves_last_checkpoint(build_train_arguments, interrupted_run, reference_run):
    arguments = ["train", "--resume", *build_train_arguments(interrupted_run, *SCHEDULE_OPTS)]
    with limit_file_size(1 << 20), pytest.raises(SystemExit, match="Free some disk space"):
        run_cli(*arguments)
    assert (interrupted_run / "model_0000008.pth").exists() and not list(
        interrupted_run.glob(".afa_d2/partial*")
    )
    run_cli(*arguments)
    assert_same_run(interrupted_run, reference_run)


@pytest.mark.slow
def test_resume_skips_corrupt_checkpoint(build_train_arguments, interrupted_run, reference_run):
    (interrupted_run / "model_0000008.pth").write_bytes(b"PK\x03\x04")
    run_cli("train", "--resume", *build_train_arguments(interrupted_run, *SCHEDULE_OPTS))
    assert "Skipping a checkpoint" in (interrupted_run / "log.txt").read_text()
    assert_same_run(interrupted_run, reference_run)


@pytest.mark.slow
def test_lower_score_after_resume_keeps_best_checkpoint(build_train_arguments, interrupted_run):
    torch.save(
        {**torch.load(interrupted_run / "model_best.pth"), "score": 99.0},
        interrupted_run / "model_best.pth",
    )
    run_cli("train", "--resume", *build_train_arguments(interrupted_run, *SCHEDULE_OPTS))
    assert torch.load(interrupted_run / "model_best.pth")["score"] == 99


@pytest.mark.parametrize(
    "extra_arguments, message",
    [
        ([], "already holds a run"),
        (["--resume", "SOLVER.IMS_PER_BATCH", 4], "IMS_PER_BATCH 2"),
        (["--resume", "SOLVER.MAX_ITER", 8], "9 iterations, more than"),
    ],
)
def test_conflicting_command_leaves_existing_run_unchanged(
    build_train_arguments, interrupted_run, extra_arguments, message
):
    def read_run_files():
        return {
            path: path.read_bytes()
            for path in interrupted_run.glob("[!.]*.*")
            if path.name != "log.txt"
        }

    before = read_run_files()
    with pytest.raises(SystemExit, match=message):
        run_cli("train", *build_train_arguments(interrupted_run, *SCHEDULE_OPTS, *extra_arguments))
    assert read_run_files() == before


def test_old_checkpoints_are_deleted(reference_run):
    names = sorted(path.stem.removeprefix("model_") for path in reference_run.glob("*.pth"))
    assert names == ["0000005", "0000007", "0000008", "best", "final"]
    assert (reference_run / "last_checkpoint").read_text() == "model_final.pth"


@pytest.mark.parametrize(
    "checkpoint_period, message", [(100, "diverged at iteration .*loss_bce is"), (1, "diverged")]
)
def test_divergence_is_reported_and_never_saved(
    build_train_arguments, tmp_path, checkpoint_period, message
):
    opts = ["SOLVER.OPTIMIZER", "SGD", "SOLVER.BASE_LR", 1e30, "SOLVER.MAX_ITER", 9]
    with pytest.raises(SystemExit, match=message):
        run_cli(
            "train",
            *build_train_arguments(tmp_path, *opts, "SOLVER.CHECKPOINT_PERIOD", checkpoint_period),
        )
    assert not (tmp_path / "model_final.pth").exists()
    for path in tmp_path.glob("*.pth"):
        assert all(x.isfinite().all() for x in torch.load(path)["model"].values())


def corrupt_file(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(32 << 10))


def test_every_loader_detects_checksum_mismatch(interrupted_run):
    cfg = afa_d2.get_config(interrupted_run / "config.yaml")
    corrupt_file(path := interrupted_run / "model_best.pth")
    cfg.MODEL.WEIGHTS = str(path)
    for load in (lambda: afa_d2.load(path), lambda: DefaultPredictor(cfg)):
        with pytest.raises(afa_d2.UserError, match=r"model_best\.pth is damaged.*checksum"):
            load()


@pytest.mark.slow
def test_truncated_best_checkpoint_is_replaced(build_train_arguments, interrupted_run):
    best_path = interrupted_run / "model_best.pth"
    best_path.write_bytes(best_path.read_bytes()[:50_000])
    corrupt_file(interrupted_run / "model_0000008.pth")
    run_cli("train", "--resume", *build_train_arguments(interrupted_run, *SCHEDULE_OPTS))
    log = (interrupted_run / "log.txt").read_text()
    assert "next validation replaces it" in log and "after 8 iterations" in log
    assert torch.load(best_path)["updates"] in (8, 12)


def test_resume_at_max_iter_writes_final_checkpoint(build_train_arguments, interrupted_run):
    run_cli(
        "train",
        "--resume",
        *build_train_arguments(interrupted_run, *SCHEDULE_OPTS, "SOLVER.MAX_ITER", 9),
    )
    assert torch.load(interrupted_run / "model_final.pth")["updates"] == 9


# Simulates a signal during a C extension's import, where a Python exception aborts the process.
SIGNAL_DURING_IMPORT_SCRIPT = """
import signal, sys
from afa_d2.cli import main
class Finder:
    def find_spec(self, name, *_):
        if name == "torch":
            try:
                signal.raise_signal(signal.SIGTERM)
            except BaseException:
                import os; os.abort()
sys.meta_path.insert(0, Finder())
main(sys.argv[1:])
"""


@pytest.mark.parametrize("command", [["export"], ["predict", "image.png"]])
def test_sigterm_during_imports_exits_cleanly(tmp_path, command):
    options = ["--weights", "model.pth", "--output", tmp_path / "model.onnx"]
    arguments = [sys.executable, "-c", SIGNAL_DURING_IMPORT_SCRIPT, *command, *options]
    process = subprocess.run(arguments, capture_output=True)
    assert (process.returncode, process.stderr) == (143, b"")
