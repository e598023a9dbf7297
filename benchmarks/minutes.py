"""Accuracy and wall-clock time of ``afa-d2 train DATA --minutes N`` on one core.

    python -m benchmarks.minutes DATA_ROOT WORK CamVid:4 Dubai:10 Scenes:4 LargeScenes:4

Each run starts with an empty cache. It is evaluated on the full test split, or on val if the
dataset has no test split. `benchmarks.smp_rival` measures the corresponding baseline.
"""

import argparse
import json
import os
import subprocess
import sys
import time

import torch

import afa_d2

from .real_data import add_data_arguments, prepare_camvid_subset, prepare_real_datasets
from .timing import describe_hardware

_CAMVID_SUBSET_SIZES = {"Scenes": (360, 480), "LargeScenes": (3000, 4000)}


def run_training(dataset_directory, run_directory, minutes):
    """Run ``afa-d2 train`` in a subprocess and return its duration in minutes.

    Args:
        dataset_directory: the command's DATA.
        run_directory: the value of ``--output``.
        minutes: the value of ``--minutes``, as a string.
    """
    command = [sys.executable, "-c", "from afa_d2.cli import main; main()"]
    command += ["train", dataset_directory, "--output", run_directory, "--minutes", minutes]
    variables = {"OMP_NUM_THREADS": "1", "FVCORE_CACHE": str(run_directory / "cache")}
    start = time.perf_counter()
    subprocess.run(command, env=os.environ | variables, check=True, stdout=subprocess.DEVNULL)
    return (time.perf_counter() - start) / 60


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_arguments(parser)
    parser.add_argument("runs", nargs="+", metavar="DATA:MINUTES")
    args = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    print(describe_hardware(), flush=True)
    datasets = prepare_real_datasets(args.data_root, args.work_directory)
    for run in args.runs:
        name, minutes = run.split(":")
        if name in datasets:
            dataset = datasets[name]
        else:
            size = _CAMVID_SUBSET_SIZES[name]
            dataset = prepare_camvid_subset(datasets["CamVid"], args.work_directory, size)
        run_directory = args.work_directory / f"{name}_{minutes}"
        elapsed_minutes = run_training(dataset.directory, run_directory, minutes)
        predictor = afa_d2.load(run_directory / "model_best.pth")
        metrics = afa_d2.evaluate(predictor, dataset.directory, split=dataset.evaluation_split)
        row = {
            "data": name,
            "minutes": minutes,
            "elapsed_minutes": elapsed_minutes,
            "iterations": predictor.cfg.SOLVER.MAX_ITER,
            "split": dataset.evaluation_split,
        }
        row |= {key: value for key, value in metrics.items() if "IoU" in key}
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
