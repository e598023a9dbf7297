"""Speed of the training mapper and of Cityscapes evaluation: ``python -m benchmarks.data``."""

import os
import random
import tempfile
from pathlib import Path

import cv2
import numpy as np
import torch
import torchvision.transforms.functional as TF
from PIL import Image, ImageOps
from torchvision.transforms import ColorJitter

from afa_d2 import get_config
from afa_d2.data import load_records
from afa_d2.data.dataset_mapper import TrainMapper
from afa_d2.data.datasets.cityscapes import LABEL_IDS
from afa_d2.data.readers.masks import convert_values_to_labels
from afa_d2.evaluation.offline import evaluate_saved_predictions

from .official import evaluate_with_cityscapesscripts
from .timing import describe_hardware, measure_seconds

HEIGHT = 1024
WIDTH = 2048
FRAME_COUNT = 16
INSTANCES_PER_FRAME = 18


def write_frames(root):
    """Write synthetic Cityscapes frames with sensor noise, and shifted labels as predictions."""
    rng = np.random.default_rng(0)
    label_ids = np.uint8(LABEL_IDS.values)
    for frame_index in range(FRAME_COUNT):
        fields = rng.random((11, 9, 17), np.float32)
        fields = [cv2.resize(x, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC) for x in fields]
        labels = np.argmax(fields, 0).astype(np.uint8)
        instance_ids = label_ids[labels].astype(np.uint16)
        for instance_index in range(INSTANCES_PER_FRAME):
            label = rng.integers(11, 19)
            centre = rng.integers([WIDTH, HEIGHT]).tolist()
            radius = int(rng.integers(15, 120))
            disc = cv2.circle(np.zeros_like(labels), centre, radius, 1, cv2.FILLED) > 0
            labels[disc] = label
            instance_ids[disc] = LABEL_IDS.values[label] * 1000 + instance_index
        image = np.array(LABEL_IDS.colors)[labels] * 0.7 + rng.normal(30, 1.5, (HEIGHT, WIDTH, 3))
        prediction = np.roll(labels, (7, 11), (0, 1))
        stem = f"city_{frame_index:06d}_000019"
        files = {
            f"cityscapes/leftImg8bit/val/city/{stem}_leftImg8bit.png": image.astype(np.uint8),
            f"cityscapes/gtFine/val/city/{stem}_gtFine_labelIds.png": label_ids[labels],
            f"cityscapes/gtFine/val/city/{stem}_gtFine_instanceIds.png": instance_ids,
            f"afa/{stem}_leftImg8bit.png": prediction,
            f"official/{stem}.png": label_ids[prediction],
        }
        for name, pixels in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(root / name)


def apply_baseline_mapper(record):
    """Apply the authors' augmentations sequentially, in PIL."""
    image = Image.open(record["file_name"]).convert("RGB")
    label_ids = np.asarray(Image.open(record["sem_seg_file_name"]))
    mask = Image.fromarray(convert_values_to_labels(label_ids, LABEL_IDS, ""))

    scale = random.uniform(0.5, 2)
    size = int(image.width * scale), int(image.height * scale)
    image = image.resize(size, Image.BICUBIC)
    mask = mask.resize(size, Image.NEAREST)

    border = tuple(
        (crop_length - length) // 2 + 1 if length < crop_length else 0
        for length, crop_length in zip(size, (WIDTH, HEIGHT), strict=True)
    )
    image = ImageOps.expand(image, border, 0)
    mask = ImageOps.expand(mask, border, 255)

    left = random.randint(0, image.width - WIDTH)
    top = random.randint(0, image.height - HEIGHT)
    box = (left, top, left + WIDTH, top + HEIGHT)
    image = image.crop(box)
    mask = mask.crop(box)

    if random.random() < 0.5:
        image = ImageOps.mirror(image)
        mask = ImageOps.mirror(mask)

    angle = random.randint(-10, 10)
    image = image.rotate(angle, Image.BILINEAR)
    mask = mask.rotate(angle, fillcolor=255)

    image = ColorJitter(0.25, 0.25, 0.25, 0.25)(image)
    return TF.pil_to_tensor(image), TF.pil_to_tensor(mask)


def _measure_ms_per_frame(function):
    return 1e3 * min(measure_seconds(function) for _ in range(2)) / FRAME_COUNT


def _compare_speed(title, run_baseline, run_afa):
    baseline_ms = _measure_ms_per_frame(run_baseline)
    afa_ms = _measure_ms_per_frame(run_afa)
    speedup = baseline_ms / afa_ms
    print(f"{title}: baseline {baseline_ms:.0f} ms, afa_d2 {afa_ms:.0f} ms, {speedup:.1f}×")


def main():
    print(describe_hardware())
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        os.environ["DETECTRON2_DATASETS"] = directory
        write_frames(root)
        records = load_records("afa_cityscapes_val")
        mapper = TrainMapper(get_config("cityscapes/afa_dla34.yaml"))
        _compare_speed(
            "Evaluation of saved masks",
            run_baseline=lambda: evaluate_with_cityscapesscripts(records, root / "official"),
            run_afa=lambda: evaluate_saved_predictions("afa_cityscapes_val", root / "afa"),
        )
        cv2.setNumThreads(1)
        torch.set_num_threads(1)
        _compare_speed(
            "Training mapper, one thread",
            run_baseline=lambda: [apply_baseline_mapper(record) for record in records],
            run_afa=lambda: [mapper(record) for record in records],
        )


if __name__ == "__main__":
    main()
