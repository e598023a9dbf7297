"""Loader workers, failing ranks, Slurm and locks, with real processes and signals."""

import errno
import fcntl
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from itertools import islice

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from afa_d2 import UserError
from afa_d2.cli import parse_arguments
from afa_d2.config.io import read_device
from afa_d2.data import build_train_loader
from afa_d2.data.datasets.cityscapes import LABEL_IDS
from afa_d2.data.shared_store import SharedStore
from afa_d2.engine import launcher
from afa_d2.engine.cluster import RankLayout, detect_rank_layout
from afa_d2.utils import file_io
from afa_d2.utils.file_io import OutputDirectory
from afa_d2.utils.workers import WorkerPool

from ..helpers import (
    ROOT,
    build_tiny_config,
    find_free_port,
    limit_file_size,
    run_cli,
    save_image,
    wait_for_file,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")

CPU_ENVIRONMENT = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
PROCESS_WORKERS = ["DATALOADER.WORKER_TYPE", "process", "DATALOADER.NUM_WORKERS", "2"]
TRAIN_NET = [sys.executable, ROOT / "train_net.py"]
FAILURE_TIMEOUT = 60


@contextmanager
def start_job(command, stderr_path, **variables):
    """Run ``command`` in a new process group, which is killed on exit."""
    with stderr_path.open("w") as stderr:
        environment = CPU_ENVIRONMENT | variables
        options = {"env": environment, "stderr": stderr, "start_new_session": True}
        with subprocess.Popen(list(map(str, command)), **options) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)


def assert_processes_exit(processes):
    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + FAILURE_TIMEOUT
    while any(map(is_alive, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def load_images(loader, batch_count=6):
    with closing(loader.iterate_from(2)) as batches:
        return [sample["image"] for batch in islice(batches, batch_count) for sample in batch]


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_process_workers_give_the_same_samples_and_share_one_cache(
    shapes_dataset, monkeypatch, start_method
):
    monkeypatch.setattr(
        multiprocessing, "Process", multiprocessing.get_context(start_method).Process
    )
    opts = ["DATASETS.FOLDER", shapes_dataset, "DATALOADER.DECODED_GB", 0.01]
    thread_loader = build_train_loader(build_tiny_config(*opts))
    process_loader = build_train_loader(build_tiny_config(*opts, *PROCESS_WORKERS))
    expected = load_images(thread_loader)
    torch.testing.assert_close(load_images(process_loader), expected, rtol=0, atol=0)
    assert not multiprocessing.active_children()
    # The workers decoded everything, and the parent sees each sample stored once.
    store, records = (
        process_loader.dataset.mapper.sample_cache.store,
        process_loader.dataset.records,
    )
    assert all(store.get(record["file_name"]) for record in records)
    sample_bytes = 64 * 64 * 4
    assert store.used_bytes // sample_bytes == len(records)


def test_shared_store_stops_at_its_capacity():
    store = SharedStore(2500)
    for key in "aabc":
        store.add(key, np.full(1000, ord(key), np.uint8))
    assert [store.get(key)[-1] for key in "ab"] == [ord("a"), ord("b")]
    assert store.get("c") is None


def test_process_workers_need_no_shared_memory_files(shapes_dataset):
    loader = build_train_loader(
        build_tiny_config("DATASETS.FOLDER", shapes_dataset, *PROCESS_WORKERS)
    )
    with limit_file_size(1024):
        assert len(load_images(loader)) == 12


def fail_in_worker(failure):
    if failure == "SIGKILL":
        os.kill(os.getpid(), signal.SIGKILL)
    raise failure("bad sample")


@pytest.mark.parametrize(
    "failure, expected, message",
    [
        ("SIGKILL", ChildProcessError, "was killed by SIGKILL"),
        (MemoryError, RuntimeError, "(?s)fail_in_worker.*MemoryError: bad sample"),
        (UserError, UserError, "^bad sample$"),
    ],
)
def test_worker_failure_propagates_with_its_cause(failure, expected, message):
    with (
        closing(WorkerPool(fail_in_worker, 1, int)) as pool,
        pytest.raises(expected, match=message),
    ):
        pool(failure)


def write_cityscapes_from_camvid(camvid_directory, root):
    """Real frames in Cityscapes' layout, with each CamVid class as a similar Cityscapes class."""
    train_ids = [10, 2, 5, 0, 1, 8, 7, 4, 13, 11, 12]
    label_ids = np.array([*(LABEL_IDS.values[i] for i in train_ids), 0], np.uint8)
    for split, frame_count in (("train", 4), ("val", 2)):
        for index, path in enumerate(sorted((camvid_directory / split).iterdir())[:frame_count]):
            stem, crop = f"cam/cam_{index:06d}_000019", np.s_[120:248, 176:304]
            image = np.asarray(Image.open(path))[crop]
            mask = np.asarray(Image.open(camvid_directory / f"{split}annot/{path.stem}.png"))[crop]
            save_image(root / f"leftImg8bit/{split}/{stem}_leftImg8bit.png", image)
            save_image(root / f"gtFine/{split}/{stem}_gtFine_labelIds.png", label_ids[mask])
            instance_ids = label_ids[mask].astype(np.uint16)
            save_image(root / f"gtFine/{split}/{stem}_gtFine_instanceIds.png", instance_ids)


@pytest.mark.slow
def test_cityscapes_job_exits_on_killed_worker_then_resumes_and_evaluates(
    shared_directory, tmp_path
):
    write_cityscapes_from_camvid(shared_directory / "data/CamVid", tmp_path / "cityscapes")
    run_directory, stderr_path = tmp_path / "run", tmp_path / "stderr"
    command = [*TRAIN_NET, "--config-file", "cityscapes/afa_dla102x.yaml", "--num-gpus", 2]
    command += ["--resume", *PROCESS_WORKERS, "MODEL.WEIGHTS", "", "DATASETS.EXTRA", "()"]
    command += ["INPUT.CROP.SIZE", [64, 64], "SOLVER.IMS_PER_BATCH", 2, "TEST.SCALES", [1.0]]
    command += ["SOLVER.CHECKPOINT_PERIOD", 2, "SOLVER.CHECKPOINTS_KEPT", 1]
    command += ["OUTPUT_DIR", run_directory]
    with start_job(command, stderr_path, DETECTRON2_DATASETS=str(tmp_path)) as job:
        wait_for_file(run_directory / "last_checkpoint", job)
        descendants = psutil.Process(job.pid).children(recursive=True)
        workers = [process for process in descendants if process.ppid() != job.pid]
        assert len(workers) == 4
        workers[-1].kill()
        assert job.wait(FAILURE_TIMEOUT) == 1
    assert f"worker {workers[-1].pid} was killed by SIGKILL" in stderr_path.read_text()
    assert_processes_exit(descendants)

    saved_iterations = int(max(run_directory.glob("model_0*.pth")).stem[-7:]) + 1
    command += ["SOLVER.MAX_ITER", saved_iterations + 1]
    with start_job(command, stderr_path, DETECTRON2_DATASETS=str(tmp_path)) as job:
        assert job.wait(300) == 0, stderr_path.read_text()
    log = (run_directory / "log.txt").read_text()
    assert "Resumed from" in log and "over 2 processes" in log
    assert (
        '"image_count": 2'
        in (run_directory / "inference/afa_cityscapes_val/scores.json").read_text()
    )


FAILING_SCRIPT = """
import os, signal, time
from afa_d2.cli import parse_train_arguments
from afa_d2.engine.launcher import launch
from detectron2.utils import comm

def main(args):
    assert comm.get_local_size() == 2
    if comm.get_rank() == 1:
        {failure}
    time.sleep(600)  # outside any collective, so it cannot detect the other rank's exit

if __name__ == "__main__":
    launch(main, parse_train_arguments())
"""


@pytest.mark.slow
def test_killed_rank_ends_the_job_with_its_cause(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(FAILING_SCRIPT.format(failure="os.kill(os.getpid(), signal.SIGKILL)"))
    with start_job([sys.executable, script, "data", "--num-gpus", 2], tmp_path / "stderr") as job:
        assert job.wait(200) == 128 + signal.SIGKILL
    assert "rank 1 was killed by SIGKILL" in (tmp_path / "stderr").read_text()


def get_srun_variables(task_index, port):
    return {
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_ID": "0",
        "SLURM_NTASKS": "2",
        "SLURM_PROCID": str(task_index),
        "SLURM_LOCALID": str(task_index),
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "MASTER_PORT": str(port),
    }


@pytest.mark.slow
def test_exception_in_one_srun_task_ends_the_other(tmp_path):
    script, port = tmp_path / "job.py", find_free_port()
    script.write_text(FAILING_SCRIPT.format(failure="raise KeyError('the cause')"))
    command = [sys.executable, script, "data"]
    with (
        start_job(command, tmp_path / "0", **get_srun_variables(0, port)) as first,
        start_job(command, tmp_path / "1", **get_srun_variables(1, port)) as second,
    ):
        assert second.wait(200) == 1
        assert first.wait(FAILURE_TIMEOUT) == 1
    assert "KeyError: 'the cause'" in (tmp_path / "1").read_text()
    assert "rank 1 has exited" in (tmp_path / "0").read_text()


@pytest.mark.slow
def test_srun_tasks_train_together_and_save_on_sigusr1(build_train_arguments, tmp_path):
    run_directory, port = tmp_path / "run", find_free_port()
    opts = ["SOLVER.MAX_ITER", 100_000, "SOLVER.CHECKPOINT_PERIOD", 2, *PROCESS_WORKERS]
    command = [*TRAIN_NET, *build_train_arguments(run_directory, *opts)]
    with (
        start_job(command, tmp_path / "0", **get_srun_variables(0, port)) as first,
        start_job(command, tmp_path / "1", **get_srun_variables(1, port)) as second,
    ):
        wait_for_file(run_directory / "last_checkpoint", first)
        for task in (first, second):
            os.killpg(task.pid, signal.SIGUSR1)  # the workers get it too
        assert [task.wait(FAILURE_TIMEOUT) for task in (first, second)] == [138, 138]
    *earlier_lines, saved, stopped = (run_directory / "log.txt").read_text().splitlines()
    assert any("over 2 processes" in line for line in earlier_lines)
    assert "Saved" in saved and "Stopped by SIGUSR1" in stopped


SRUN_TASK = {"SLURM_PROCID": "3", "SLURM_LOCALID": "1", "SLURM_NTASKS": "4", "SLURM_JOB_ID": "7"}
SRUN_TASK |= {"SLURM_NODELIST": "gpu[03-05,09]-ib,cpu1"}


@pytest.mark.parametrize(
    "variables, options, expected",
    [
        (SRUN_TASK, [], RankLayout(4, 3, 1, 1, "tcp://gpu03-ib:20007")),
        (SRUN_TASK, ["--num-gpus", "2"], RankLayout(8, 6, 2, 2, "tcp://gpu03-ib:20007")),
        (SRUN_TASK | {"ENVIRONMENT": "BATCH"}, [], RankLayout()),
        (SRUN_TASK | {"SLURM_STEP_NUM_TASKS": "1"}, [], RankLayout()),
        (
            SRUN_TASK
            | {"TORCHELASTIC_RUN_ID": "", "WORLD_SIZE": "6", "RANK": "5", "LOCAL_RANK": "2"},
            [],
            RankLayout(6, 5, 2, 1, "env://"),
        ),
    ],
    ids=["srun", "srun with --num-gpus", "batch script", "one task", "torchrun under srun"],
)
def test_rank_layout_follows_the_environment(monkeypatch, variables, options, expected):
    monkeypatch.setattr(os, "environ", variables)
    assert detect_rank_layout(parse_arguments(["train", "data", *options])) == expected


def test_backend_follows_the_configured_device(tmp_path, monkeypatch):
    (tmp_path / "base.yaml").write_text("MODEL: {DEVICE: cpu}")
    (tmp_path / "job.yaml").write_text("_BASE_: base.yaml\nSOLVER: {MY_KEY: 1}")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)

    def select_backend(config_file, *opts):
        layout = RankLayout(world_size=2, process_count=2)
        return launcher._select_backend(read_device(config_file, opts), layout)

    assert select_backend("cityscapes/afa_dla102x.yaml") == "nccl"
    assert select_backend("cityscapes/afa_dla102x.yaml", "MODEL.DEVICE", "cpu") == "gloo"
    assert select_backend(tmp_path / "job.yaml") == "gloo"
    with pytest.raises(UserError, match="all 2 ranks on one GPU"):
        select_backend(None, "MODEL.DEVICE", "cuda:0")


def test_more_ranks_than_devices_is_an_error(shapes_dataset):
    with pytest.raises(SystemExit, match=r"--num-gpus is 4096.*MODEL\.DEVICE cpu"):
        run_cli("train", shapes_dataset, "--num-gpus", 4096)


@pytest.mark.slow
@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK])
def test_lease_lock_excludes_live_job_and_expires_after_job_exits(
    tmp_path, monkeypatch, error_number
):
    def reject_flock(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", reject_flock)
    monkeypatch.setattr(file_io, "_LEASE_SECONDS", 1)
    with monkeypatch.context() as other_node:
        other_node.setattr("socket.gethostname", lambda: "other-node")
        with OutputDirectory(tmp_path).lock():
            lease = (tmp_path / ".afa_d2/lease").read_bytes()
            with pytest.raises(UserError, match="Another run"), OutputDirectory(tmp_path).lock():
                pass
    assert b"other-node" in lease
    (tmp_path / ".afa_d2/lease").write_bytes(lease)  # the stale lease after a SIGKILL
    with OutputDirectory(tmp_path).lock():
        assert (tmp_path / ".afa_d2/lease").read_bytes() != lease


def test_stale_staging_is_removed_without_signalling_a_process(tmp_path, monkeypatch):
    """On Windows, os.kill(pid, 0) sends Ctrl-C."""
    monkeypatch.setattr(psutil, "pid_exists", lambda pid: pid == os.getpid())
    monkeypatch.delattr(os, "kill")
    with OutputDirectory(tmp_path).stage_file("result") as path:
        path.write_text("")
        stale = path.parent.with_name(path.parent.name.replace(str(os.getpid()), "1", 1))
        stale.mkdir()
        OutputDirectory(tmp_path)
        assert path.exists() and not stale.exists()
