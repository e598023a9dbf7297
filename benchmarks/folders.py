"""Large custom datasets: validation of many images, and crops and inference on a large GeoTIFF."""

import argparse
import json
import os
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import rasterio
from detectron2.modeling import build_model
from PIL import Image
from pycocotools import mask as coco_mask

from afa_d2 import Predictor, get_config
from afa_d2.data import load_records, read_labels
from afa_d2.data.dataset_mapper import TrainMapper
from afa_d2.data.formats.registration import resolve_dataset_name
from afa_d2.data.label_space import build_label_space
from afa_d2.data.readers.labels import open_labels
from afa_d2.data.validation import check_datasets
from afa_d2.engine.detectron2_setup import initialize_detectron2
from afa_d2.inference.batch_job import predict_files
from afa_d2.inference.writers import PredictionWriter

from .timing import describe_hardware, measure_seconds

CLASS_COUNT = 6
LABEL_SPACE = build_label_space([f"class {i}" for i in range(CLASS_COUNT)]).replace_encoding(
    "values"
)
RASTER_SIZE = 40_000
WINDOW_SIZE = 2000
CROP_COUNT = 200
OPTS = ["MODEL.WEIGHTS", "", "MODEL.SEM_SEG_HEAD.NUM_CLASSES", CLASS_COUNT, "TEST.FLIP", False]
rng = np.random.default_rng(0)


def _format_peak_memory():
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB"


def _make_random_blocks(value_count, size, band_count):
    """Return (size, size, band_count) uint8 values that are constant in 8×8 blocks."""
    cells = rng.integers(value_count, size=(size // 8, size // 8, band_count), dtype=np.uint8)
    return cells.repeat(8, 0).repeat(8, 1)


def benchmark_dataset_check(root, image_count):
    """Time dataset validation with a cold and a warm cache.

    Args:
        root: an empty directory, which receives the dataset.
        image_count: the number of 64×64 images to generate.
    """
    (root / "images").mkdir()
    (root / "masks").mkdir()
    (root / "classes.txt").write_text("\n".join(f"c{index}" for index in range(CLASS_COUNT)))
    for index in range(image_count):
        image = _make_random_blocks(256, size=64, band_count=3)
        mask = _make_random_blocks(CLASS_COUNT, size=64, band_count=1)[..., 0]
        Image.fromarray(image).save(root / f"images/{index}.jpg")
        Image.fromarray(mask).save(root / f"masks/{index}.png")
    print(f"Before: {_format_peak_memory()}")
    for title in ("cold cache", "warm cache"):
        start = time.process_time()
        check_datasets([resolve_dataset_name(root, "train")])
        seconds = time.process_time() - start
        print(
            f"{image_count} images of 64×64, {title}: {seconds:.1f} CPU-s, {_format_peak_memory()}"
        )


def _write_sparse_raster(path, size, value_count, band_count, row_count):
    """Write a square GeoTIFF in which only the first ``row_count`` rows contain data."""
    profile = {
        "driver": "GTiff",
        "width": size,
        "height": size,
        "count": band_count,
        "dtype": "uint8",
        "crs": "EPSG:32633",
        "transform": rasterio.Affine(1, 0, 5e5, 0, -1, 4e6),
        "tiled": True,
        "compress": "deflate",
        "sparse_ok": True,
        "nodata": 255,
    }
    with rasterio.Env(GDAL_CACHEMAX=64 << 20), rasterio.open(path, "w", **profile) as raster:
        for top in range(0, min(row_count, size), WINDOW_SIZE):
            for left in range(0, size, WINDOW_SIZE):
                pixels = _make_random_blocks(value_count, WINDOW_SIZE, band_count)
                window = ((top, top + WINDOW_SIZE), (left, left + WINDOW_SIZE))
                raster.write(pixels.transpose(2, 0, 1), window=window)


def benchmark_large_raster(root, row_count):
    """Time training crops from a small and a large GeoTIFF, and inference on the large one.

    Args:
        root: an empty directory, which receives the rasters and the predictions.
        row_count: the number of rows that contain data.
    """
    cfg = get_config("folder/afa_r18.yaml", OPTS)
    mapper = TrainMapper(cfg)
    for size in (WINDOW_SIZE, RASTER_SIZE):
        image_path = root / f"{size}.tif"
        mask_path = root / f"{size}_mask.tif"
        _write_sparse_raster(image_path, size, 255, band_count=3, row_count=row_count)
        _write_sparse_raster(mask_path, size, CLASS_COUNT, band_count=1, row_count=row_count)
        record = {
            "file_name": image_path,
            "sem_seg_file_name": mask_path,
            "label_space": LABEL_SPACE,
            "box": (0, min(row_count, size), 0, size),
        }
        seconds = measure_seconds(lambda x=record: [mapper(x) for _ in range(CROP_COUNT)])
        print(f"A crop from {size}×{size}: {1e3 * seconds / CROP_COUNT:.1f} ms")
    model = build_model(cfg).eval()
    model.mark_trained()
    writer = PredictionWriter(Predictor(cfg, model, LABEL_SPACE))
    seconds = measure_seconds(lambda: predict_files(writer, [image_path], root / "results"))
    print(
        f"Predicting {RASTER_SIZE}×{RASTER_SIZE}, {row_count} rows with data: "
        f"{seconds:.0f} s, {_format_peak_memory()}"
    )


def benchmark_polygons(root, polygon_count):
    """Time the labels of a 30-megapixel COCO image, against decoding each polygon with pycocotools.

    Args:
        root: an empty directory, which receives the dataset.
        polygon_count: of 24-sided polygons with a radius of 10 to 60 pixels.
    """
    height, width = 5000, 6000
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], 1)
    rings = [
        (rng.uniform(0, (width, height)) + rng.uniform(10, 60) * circle).ravel().tolist()
        for _ in range(polygon_count)
    ]
    content = {
        "images": [{"id": 1, "file_name": "a.tif"}],
        "categories": [{"id": 1, "name": "object"}],
        "annotations": [{"image_id": 1, "category_id": 1, "segmentation": [x]} for x in rings],
    }
    (root / "instances.json").write_text(json.dumps(content))
    Image.new("RGB", (width, height)).save(root / "a.tif")
    print(f"Checking: {measure_seconds(lambda: resolve_dataset_name(root, 'train')):.2f} s")
    (record,) = load_records(resolve_dataset_name(root, "train"))
    print(f"All labels: {measure_seconds(lambda: read_labels(record)):.2f} s")
    for title in ("The first crop", "A later crop"):
        seconds = measure_seconds(lambda: open_labels(record)[2000:2512, 3000:3512])
        print(f"{title} of 512×512: {1e3 * seconds:.0f} ms")
    encoded = coco_mask.frPyObjects(rings[:20], height, width)
    seconds = measure_seconds(lambda: [coco_mask.decode(rle).any() for rle in encoded])
    print(f"pycocotools, extrapolated from 20 polygons: {seconds * polygon_count / 20:.0f} s")


CASES = {
    "check": benchmark_dataset_check,
    "polygons": benchmark_polygons,
    "raster": benchmark_large_raster,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("size", type=int, help="the number of images, polygons, or rows with data")
    args = parser.parse_args()
    print(describe_hardware())
    initialize_detectron2()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["FVCORE_CACHE"] = f"{directory}/.cache"
        CASES[args.case](Path(directory), args.size)


if __name__ == "__main__":
    main()
