"""Starting a job's ranks, and ending all of them when one fails.

Detectron2's ``launch`` is not used: in 0.6 it needs GPUs, and it picks the backend without the
config.
"""

import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from argparse import Namespace
from datetime import timedelta
from multiprocessing.connection import wait
from typing import Any, NoReturn

import torch
from detectron2.utils import comm
from torch import distributed

from ..config.io import read_device
from ..utils.errors import UserError
from ..utils.workers import STOP_SIGNALS, describe_exit, exit_with_parent
from .cluster import RankLayout, detect_rank_layout
from .detectron2_setup import initialize_detectron2
from .signals import Main, handle_stop_signals, run_with_error_handling

# Detectron2's, which covers the main process's scoring of a large dataset.
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
_MONITOR_TIMEOUT = timedelta(days=365)
# After one rank has exited, the others get this long to log their own errors and exit.
_GRACE_SECONDS = 5


def launch(main: Main, args: Namespace) -> None:
    """Call ``main(args)`` in every rank of this machine, with the process group initialized.

    Args:
        main: picklable, such as a module-level function.
        args: from `afa_d2.cli.parse_train_arguments`.
    """
    run_with_error_handling(lambda args: _launch(main, args), args)


def _launch(main: Main, args: Namespace) -> None:
    layout = detect_rank_layout(args)
    if layout.world_size == 1:
        main(args)
        return
    backend = _select_backend(read_device(args.config_file, args.opts), layout)
    if layout.process_count == 1:
        _run_rank(main, args, layout, backend, process_index=0)
        return
    context = multiprocessing.get_context("spawn")
    start_method = multiprocessing.get_start_method()
    processes = [
        context.Process(
            target=_run_spawned_rank,
            args=(start_method, main, args, layout, backend, index),
            name=f"rank {layout.first_rank + index}",
        )
        for index in range(layout.process_count)
    ]
    _supervise_ranks(processes)


def _select_backend(configured_device: str | None, layout: RankLayout) -> str:
    gpu_count, process_count = torch.cuda.device_count(), layout.process_count
    device = configured_device or ("cuda" if gpu_count else "cpu")
    if device.startswith("cuda:"):
        raise UserError(
            f"MODEL.DEVICE is {device}, which would put all {layout.world_size} ranks on one GPU. "
            "Set it to cuda, and select the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if device == "cuda":
        max_processes = gpu_count
    else:
        max_processes = process_count if configured_device else os.cpu_count() or 1
    if process_count > max_processes:
        raise UserError(
            f"--num-gpus is {process_count}, but this machine has {gpu_count} GPUs. Lower it, or "
            "pass MODEL.DEVICE cpu to run the ranks on the CPU."
        )
    return "nccl" if device == "cuda" else "gloo"


def _supervise_ranks(processes: list[Any]) -> None:
    """Start the ranks, forward stop signals to them, and exit as the first one that fails does."""

    def forward_signal(signal_number: int) -> None:
        for child in multiprocessing.active_children():
            os.kill(child.pid, signal_number)  # type: ignore[arg-type]

    running, failed = {}, None
    try:
        with handle_stop_signals(forward_signal):
            for process in processes:
                process.start()
                running[process.sentinel] = process
            while running and failed is None:
                process = running.pop(wait(list(running))[0])  # type: ignore[call-overload]
                process.join()
                failed = process if process.exitcode else None
            deadline = time.monotonic() + _GRACE_SECONDS
            for process in running.values():
                process.join(max(deadline - time.monotonic(), 0))
    finally:
        for process in running.values():
            process.kill()
            process.join()
    if failed is None:
        return
    status = failed.exitcode if failed.exitcode > 0 else 128 - failed.exitcode
    if status - 128 not in STOP_SIGNALS:
        message = f"error: {failed.name} {describe_exit(failed.exitcode)}, which ended the job."
        print(message, file=sys.stderr)
    sys.exit(status)


def _run_spawned_rank(start_method: str, *arguments: Any) -> None:
    exit_with_parent()
    # A spawned process would spawn its loader workers too, and each would import PyTorch again.
    multiprocessing.set_start_method(start_method, force=True)
    _run_rank(*arguments)


def _run_rank(
    main: Main, args: Namespace, layout: RankLayout, backend: str, process_index: int
) -> None:
    rank = layout.first_rank + process_index
    try:
        _initialize_process_group(layout, backend, process_index)
        monitor = _PeerMonitor()
        run_with_error_handling(main, args)
        comm.synchronize()
        monitor.close()
        distributed.destroy_process_group()
    except SystemExit as request:
        if isinstance(request.code, str):
            _exit_immediately(1, f"[rank {rank}] {request.code}")
        _exit_immediately(request.code or 0)
    except KeyboardInterrupt:
        _exit_immediately(128 + signal.SIGINT)
    except BaseException:
        _exit_immediately(1, f"[rank {rank}] {traceback.format_exc()}")


def _initialize_process_group(layout: RankLayout, backend: str, process_index: int) -> None:
    initialize_detectron2()
    if backend == "nccl":
        # With srun's --gpus-per-task, each task sees only its own GPUs.
        local_rank = layout.first_local_rank + process_index
        torch.cuda.set_device(local_rank % torch.cuda.device_count())
    distributed.init_process_group(
        backend,
        layout.url,
        timeout=_COLLECTIVE_TIMEOUT,
        world_size=layout.world_size,
        rank=layout.first_rank + process_index,
    )
    hosts = comm.all_gather(socket.gethostname())
    ranks_by_host = [
        [rank for rank, other in enumerate(hosts) if other == host] for host in dict.fromkeys(hosts)
    ]
    # For comm.get_local_rank, which DefaultTrainer calls. Detectron2 0.6 has no setter.
    comm._LOCAL_PROCESS_GROUP, _ = distributed.new_subgroups_by_enumeration(ranks_by_host)
    if backend == "gloo" and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // comm.get_local_size(), 1))


class _PeerMonitor:
    """Exits this rank when another one has died, on any machine and whatever this one is doing.

    Rank 0 and each other rank wait for a message from each other on a gloo group of their own. The
    death of either closes the connection, which NCCL's collectives would notice only at a timeout.
    """

    def __init__(self) -> None:
        self._group = distributed.new_group(backend="gloo", timeout=_MONITOR_TIMEOUT)
        self._peers = range(1, comm.get_world_size()) if comm.is_main_process() else range(1)
        self._threads = [
            threading.Thread(target=self._wait_for_peer, args=(peer,), daemon=True)
            for peer in self._peers
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        for peer in self._peers:
            distributed.send(torch.zeros(1), peer, self._group)
        for thread in self._threads:
            thread.join()

    def _wait_for_peer(self, peer: int) -> None:
        try:
            distributed.recv(torch.zeros(1), peer, self._group)
        except RuntimeError:
            time.sleep(_GRACE_SECONDS)
            _exit_immediately(1, f"[rank {comm.get_rank()}] error: rank {peer} has exited.")


def _exit_immediately(status: int, message: str = "") -> NoReturn:
    """Skip interpreter shutdown, in which a process group with pending work may block."""
    sys.stdout.flush()
    if message:
        print(message, file=sys.stderr)
    sys.stderr.flush()
    os._exit(status)
