"""``afa-d2 check-data``: dataset validation, class frequencies, and previews of the samples."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from detectron2.config import CfgNode

from ..config.nodes import list_dataset_names
from ..data import LabelSpace, build_train_loader, load_records, read_labels
from ..data.formats.dataset_info import DatasetInfo
from ..data.formats.registration import (
    FOLDER_PREFIX,
    bind_dataset_names,
    get_dataset_info,
    save_manifest,
)
from ..data.readers.images import convert_to_rgb
from ..data.readers.samples import read_record_rgb
from ..data.validation import build_dataset_report, check_datasets
from ..engine.config_resolution import (
    Purpose,
    get_shared_label_space,
    resolve_config,
    validate_run_config,
)
from ..utils.dataset_names import get_display_name
from ..utils.errors import format_truncated_list
from ..utils.file_io import OutputDirectory
from ..visualization.drawing import (
    add_legend,
    downsample,
    draw_contact_sheet,
    draw_overlay,
    encode_image,
)
from ..visualization.tables import format_table

logger = logging.getLogger(__name__)

_CLASSES_FILE = "classes.jpg"
_SAMPLES_FILE = "augmented_samples.jpg"
_MAX_DRAWN_CLASSES = 300
_SAMPLE_COUNT = 12
_PANEL_SIZE = 256


def check_data(cfg: CfgNode, overwrite: bool = False) -> dict[str, Any]:
    """Validate and summarize a config's datasets, and write previews to ``OUTPUT_DIR``.

    Args:
        cfg: from `get_config`.
        overwrite: replace files that this command did not write.

    Returns:
        The detected format as "decided", the "warnings", each class's "pixels" in all splits, the
        image paths of the "splits", and what is "skipped".
    """
    validate_run_config(cfg)
    cfg = resolve_config(cfg, Purpose.NEW_RUN)
    outputs = OutputDirectory(cfg.OUTPUT_DIR, "check-data", overwrite=overwrite)
    outputs.check_writable([_CLASSES_FILE, _SAMPLES_FILE])
    names = list_dataset_names(cfg)
    label_space = get_shared_label_space(cfg, names)
    dataset_info = get_dataset_info(names[0])
    if dataset_info and (dataset_info.records["test"] or dataset_info.errors["test"]):
        names += bind_dataset_names([f"{FOLDER_PREFIX}test"], cfg.DATASETS.FOLDER)
    scans = check_datasets(names)
    report = build_dataset_report(scans, cfg.DATASETS.TRAIN, cfg.DATASETS.TEST)
    pixel_counts = {name: scan[:, : len(label_space) + 1] for name, scan in scans.items()}
    for name, counts in pixel_counts.items():
        _log_class_frequencies(name, counts, label_space)
    report.log()
    if manifest_path := save_manifest(outputs, names[0]):
        logger.info("The manifest is %s.", manifest_path)

    if first_name := next(iter(scans), None):
        sheet = _draw_class_sheet(cfg, first_name, pixel_counts[first_name], label_space)
        outputs.write(_CLASSES_FILE, encode_image(sheet, "JPEG"))
        logger.info("See that each name fits its contour in %s.", outputs.directory / _CLASSES_FILE)
    if cfg.DATASETS.TRAIN:
        outputs.write(_SAMPLES_FILE, encode_image(_draw_sample_sheet(cfg, label_space), "JPEG"))
        logger.info("Augmented training samples are in %s.", outputs.directory / _SAMPLES_FILE)
    if report.warnings:
        logger.info("It can be trained on, but mind the warnings: %d.", len(report.warnings))
    else:
        logger.info("No problems found.")
    totals = {
        class_name: sum(int(counts[:, label].sum()) for counts in pixel_counts.values())
        for label, class_name in enumerate(label_space.names)
    }
    return report._asdict() | {"pixels": totals} | _list_files(names, dataset_info)


def _list_files(names: Sequence[str], dataset_info: DatasetInfo | None) -> dict[str, Any]:
    if dataset_info is None:
        records_by_split = {name: load_records(name) for name in names}
    else:
        records_by_split = {split: x for split, x in dataset_info.records.items() if x}
    skipped = dataset_info.skipped if dataset_info else {}
    return {
        "splits": {
            split: [x["file_name"] for x in each] for split, each in records_by_split.items()
        },
        "skipped": [{"path": path, "reason": reason} for path, reason in sorted(skipped.items())],
    }


def _log_class_frequencies(name: str, pixel_counts: np.ndarray, label_space: LabelSpace) -> None:
    """``pixel_counts`` is (N, K + 1), with the ignored pixels last."""
    percentages = 100 * pixel_counts.sum(0) / pixel_counts.sum()
    image_counts = (pixel_counts > 0).sum(0)
    rows = zip([*label_space.names, "(ignored)"], percentages, image_counts, strict=True)
    table = format_table(rows, ["class", "% of pixels", "images"])
    sizes = Counter(f"{x['height']}×{x['width']}" for x in load_records(name) if "height" in x)
    size_list = format_truncated_list((f"{size} ({n})" for size, n in sizes.most_common()), 6)
    size_text = f" of height×width {size_list}" if sizes else ""
    logger.info(
        "%s, %d images%s:\n%s\n", get_display_name(name), len(pixel_counts), size_text, table
    )


def _draw_class_sheet(
    cfg: CfgNode, name: str, pixel_counts: np.ndarray, label_space: LabelSpace
) -> np.ndarray:
    """Draw each class's contour in the image at the 90th percentile of its area."""
    records = load_records(name)
    panels: list[tuple[str, np.ndarray]] = []
    for label, class_name in enumerate(label_space.names[:_MAX_DRAWN_CLASSES]):
        indices = np.flatnonzero(pixel_counts[:, label])
        if not len(indices):
            panels.append((f"{class_name}: no pixels", np.zeros((16, _PANEL_SIZE, 3), np.uint8)))
            continue
        by_area = indices[pixel_counts[indices, label].argsort()]
        record = records[by_area[int(0.9 * len(indices))]] | {"ranges": cfg.INPUT.RANGES}
        image = downsample(read_record_rgb(record), _PANEL_SIZE)
        mask = downsample((read_labels(record) == label).astype(np.float32), _PANEL_SIZE) > 0.25
        panel = np.ascontiguousarray(np.where(mask[..., None], image, image // 3))
        contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
        panels.append((class_name, cv2.drawContours(panel, contours, -1, (255, 255, 0))))
    return draw_contact_sheet(panels, columns=6)


def _draw_sample_sheet(cfg: CfgNode, label_space: LabelSpace) -> np.ndarray:
    panels = []
    with closing(build_train_loader(cfg).iterate_from(0)) as batches:
        for sample in islice(chain.from_iterable(batches), _SAMPLE_COUNT):
            pixels = sample["image"].permute(1, 2, 0).numpy()
            pixels = pixels if cfg.INPUT.FORMAT == "RGB" else pixels[..., ::-1]
            image = downsample(convert_to_rgb(pixels), _PANEL_SIZE)
            labels = sample["sem_seg"].numpy().astype(label_space.dtype)
            labels = downsample(labels, _PANEL_SIZE, cv2.INTER_NEAREST)
            overlay = draw_overlay(image, labels, label_space.colors, label_space.background)
            panels.append((Path(sample["file_name"]).name, np.hstack([image, overlay])))
    return add_legend(draw_contact_sheet(panels, columns=3), label_space.names, label_space.colors)
