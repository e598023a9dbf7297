"""Boundary evaluation against pyEdgeEval: ``python -m benchmarks.boundaries MAPS [--no-nms]``.

MAPS contains a PNG for each BSDS500 test image. Requires ``pip install pyEdgeEval``.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from pyEdgeEval.common.binary_label import evaluate_boundaries_threshold_multiple_gts

from afa_d2.data import load_records
from afa_d2.data.datasets.boundary_sets import BSDS_PROTOCOL
from afa_d2.data.readers.boundaries import read_annotations, read_boundary_map
from afa_d2.evaluation.boundary.precision_recall import THRESHOLDS, PrecisionRecall, count_matches
from afa_d2.inference.edge_nms import suppress_non_maxima

from .timing import describe_hardware, measure_seconds


def compare_with_pyedgeeval(image_id, edge_probability, annotations):
    """Print both implementations' duration and best F-measure for one image.

    Args:
        image_id: the title of the printed row.
        edge_probability: (H, W) in [0, 1].
        annotations: an (H, W) boundary mask for each annotator.
    """
    run_afa = partial(count_matches, edge_probability, annotations, BSDS_PROTOCOL["tolerance"])
    afa_counts = run_afa()
    afa_seconds = min(measure_seconds(run_afa) for _ in range(3))

    start = time.perf_counter()
    reference_counts = evaluate_boundaries_threshold_multiple_gts(
        THRESHOLDS, edge_probability, annotations
    )
    reference_seconds = time.perf_counter() - start

    afa_f = PrecisionRecall.from_counts(afa_counts).f.max()
    reference_f = PrecisionRecall.from_counts(np.stack(reference_counts, 1)).f.max()
    print(
        f"{image_id}: pyEdgeEval {reference_seconds:.1f} s, best F {reference_f:.4f}; "
        f"afa_d2 {afa_seconds:.3f} s, {afa_f:.4f}; {reference_seconds / afa_seconds:.0f}×"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("maps", type=Path)
    parser.add_argument("--no-nms", action="store_true")
    parser.add_argument("--images", type=int, default=2, help="number of images for pyEdgeEval")
    args = parser.parse_args()
    print(describe_hardware())
    command = [Path(sys.executable).with_name("afa-d2"), "score", "--dataset", "afa_bsds500_test"]
    command += ["--predictions", args.maps]
    if args.no_nms:
        command.append("--no-nms")
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache_directory}
        run_command = partial(subprocess.run, command, env=environment, check=True)
        cold_seconds = measure_seconds(run_command)
        warm_seconds = measure_seconds(run_command)
    print(f"afa-d2 score: {cold_seconds:.1f} s with compilation, then {warm_seconds:.1f} s")

    for record in load_records("afa_bsds500_test")[: args.images]:
        edge_probability = read_boundary_map(args.maps / f"{record['image_id']}.png")
        if not args.no_nms:
            radius = BSDS_PROTOCOL["nms_radius"]
            edge_probability = suppress_non_maxima(edge_probability, radius) / 255
        annotations = read_annotations(record["sem_seg_file_name"])
        compare_with_pyedgeeval(record["image_id"], edge_probability, annotations)


if __name__ == "__main__":
    main()
