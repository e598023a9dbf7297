"""Wall-clock and peak-memory measurement."""

import multiprocessing
import platform
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch


class Measurement(NamedTuple):
    startup_seconds: float  # from process start to the end of the first call
    seconds: float  # the median of the later calls, or the first call if there are none
    peak_gb: float  # resident set size on a CPU, allocated memory on a GPU


def measure_in_subprocess(build_workload, *args, repeats=3):
    """Time a workload in a new process, which isolates its peak memory and allocator state.

    Args:
        build_workload: a picklable function that returns the callable to time.
        args: the arguments of ``build_workload``.
        repeats: the number of timed calls after the first.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        future = executor.submit(_measure_workload, time.time(), build_workload, args, repeats)
        return future.result()


def _measure_workload(start_time, build_workload, args, repeats):
    workload = build_workload(*args)
    first_call_seconds = measure_seconds(workload)
    startup_seconds = time.time() - start_time
    durations = [measure_seconds(workload) for _ in range(repeats)]
    seconds = statistics.median(durations) if durations else first_call_seconds
    if torch.cuda.is_initialized():
        peak_bytes = torch.cuda.max_memory_allocated()
    else:
        peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Measurement(startup_seconds, seconds, peak_bytes / 1e9)


# Duplicates afa_d2's function, because the baseline's process must not import afa_d2.
def measure_seconds(function):
    """Return the wall-clock duration of ``function()``, including queued CUDA kernels."""
    start = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def describe_hardware():
    if torch.cuda.is_available():
        return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cpu_name = names[0] if names else platform.processor()
    return f"{cpu_name}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}"
