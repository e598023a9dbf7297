"""Distillation on 30 labelled CamVid frames, with and without the other 337 as unlabelled data.

    python -m benchmarks.unlabelled DATA_ROOT WORK TEACHER

TEACHER is trained on the 30 frames only: ``python -m benchmarks.minutes DATA_ROOT WORK Scenes:4``.
"""

import argparse
from pathlib import Path

import afa_d2

from .real_data import add_data_arguments, prepare_camvid_subset, prepare_real_datasets

MAX_ITER = 500


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_arguments(parser)
    parser.add_argument("teacher", type=Path)
    args = parser.parse_args()
    camvid = prepare_real_datasets(args.data_root, args.work_directory)["CamVid"]
    labelled_directory = prepare_camvid_subset(camvid, args.work_directory, (360, 480)).directory
    unlabelled_directory = args.work_directory / "unlabelled"
    if not unlabelled_directory.exists():
        unlabelled_directory.mkdir()
        for path in (camvid.directory / "train/images").iterdir():
            if not (labelled_directory / "train/images" / path.name).exists():
                (unlabelled_directory / path.name).symlink_to(path.resolve())
    for run_name, unlabelled in [
        ("with_unlabelled", unlabelled_directory),
        ("without_unlabelled", ""),
    ]:
        student = afa_d2.distill(
            args.teacher,
            labelled_directory,
            args.work_directory / run_name,
            unlabelled=unlabelled,
            opts=["SOLVER.MAX_ITER", MAX_ITER, "SEED", 0],
        )
        miou = afa_d2.evaluate(student, camvid.directory, split="test")["mIoU"]
        print(f"{run_name}: test mIoU {miou:.1f}", flush=True)


if __name__ == "__main__":
    main()
