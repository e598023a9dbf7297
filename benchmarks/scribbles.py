"""Training on simulated scribbles against training on the full masks of the same Nuclei images.

    python -m benchmarks.scribbles DATA_ROOT WORK masks thin thick [KEY VALUE ...]

Strokes are derived from the true masks, and cover at most 2% of each image. "thin" ones are one
pixel wide, and "thick" ones are labelme's lines of 10 pixels. Every run is scored on the full masks
of the validation split.
"""

import argparse
import json
import shutil

import cv2
import numpy as np
from PIL import Image

import afa_d2
from afa_d2.data.readers.geometry import STROKE_WIDTH
from afa_d2.utils.sequences import subsample_evenly

from .real_data import add_data_arguments
from .timing import describe_hardware

IMAGE_COUNT = 10
MAX_LABELED_FRACTION = 0.02
ITERATION_COUNT = 100
_STROKE_WIDTHS = {"thin": 1, "thick": STROKE_WIDTH - 1}
_MAX_STROKE_LENGTHS = {"thin": 30, "thick": 8}


def simulate_strokes(is_nucleus, kind, rng):
    """Return labelme shapes: straight strokes, in turn inside nuclei and in the background.

    Args:
        is_nucleus: (H, W) bool.
        kind: "thin" or "thick".
        rng: decides where each stroke starts, and its direction.
    """
    width = _STROKE_WIDTHS[kind]
    regions = {"nucleus": is_nucleus, "background": ~is_nucleus}
    depths = {
        name: cv2.distanceTransform(np.uint8(x), cv2.DIST_L2, 5) for name, x in regions.items()
    }
    is_covered = np.zeros(is_nucleus.shape, np.uint8)
    shapes = []
    while True:
        name = list(regions)[len(shapes) % 2]
        is_allowed = depths[name] >= min(width / 2 + 1, depths[name].max())
        start = rng.choice(np.argwhere(is_allowed))[::-1]
        angle = rng.uniform(0, 2 * np.pi)
        steps = np.arange(_MAX_STROKE_LENGTHS[kind])[:, None] * [np.cos(angle), np.sin(angle)]
        points = np.rint(start + steps).astype(int).clip(0, np.array(is_nucleus.shape[::-1]) - 1)
        length = np.append(is_allowed[points[:, 1], points[:, 0]], False).argmin()
        ends = points[[0, length - 1]].tolist()
        cv2.line(is_covered, *ends, 1, width)
        if is_covered.mean() > MAX_LABELED_FRACTION:
            return shapes
        shapes.append(
            {"label": name, "shape_type": "polygon" if width == 1 else "line", "points": ends}
        )


def write_dataset(source, directory, kind):
    """Write the training images with labels of one kind, and a manifest that adds the val split."""
    shutil.rmtree(directory, ignore_errors=True)
    (directory / "images").mkdir(parents=True)
    (directory / "labels").mkdir()
    rng = np.random.default_rng(0)
    # Spread over the brightness, so that fluorescence and bright-field images are both included.
    paths = sorted((source / "train/images").iterdir(), key=lambda x: np.mean(Image.open(x)))
    for path in subsample_evenly(paths, IMAGE_COUNT):
        shutil.copy(path, directory / "images")
        (mask_path,) = (source / "train/masks").glob(f"{path.stem}.*")
        if kind == "masks":
            shutil.copy(mask_path, directory / "labels")
        else:
            shapes = simulate_strokes(np.asarray(Image.open(mask_path)) > 0, kind, rng)
            (directory / f"labels/{path.stem}.json").write_text(json.dumps({"shapes": shapes}))
    train = {
        "format": "masks" if kind == "masks" else "labelme",
        "images": "images",
        "labels": "labels",
    }
    val = {"images": str(source / "val/images"), "labels": str(source / "val/masks")}
    manifest = {"splits": {"train": train, "val": val}, "classes": ["background", "nucleus"]}
    (directory / "afa_dataset.yaml").write_text(json.dumps(manifest))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_arguments(parser)
    parser.add_argument("words", nargs="+", metavar="KIND")
    args = parser.parse_args()
    kinds = [word for word in args.words if word in ("masks", *_STROKE_WIDTHS)]
    opts = [
        "SOLVER.MAX_ITER",
        ITERATION_COUNT,
        "SEED",
        1,
        "TEST.SPOT_WINDOWS",
        0,
        *args.words[len(kinds) :],
    ]
    print(describe_hardware(), flush=True)
    for kind in kinds:
        directory = args.work_directory / f"nuclei_{kind}"
        write_dataset((args.data_root / "Nuclei").resolve(), directory, kind)
        run_directory = args.work_directory / f"run_{kind}"
        afa_d2.train(directory, run_directory, opts=opts, overwrite=True)
        scores = json.loads((run_directory / "inference/afa_folder_val/scores.json").read_text())
        print(json.dumps({"labels": kind, "IoU-nucleus": scores["IoU-nucleus"]}), flush=True)


if __name__ == "__main__":
    main()
