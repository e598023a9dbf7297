import json
import logging
import shutil

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from PIL import Image

from afa_d2 import UserError
from afa_d2.data import load_records, read_labels
from afa_d2.data.datasets.cityscapes import TRAIN_IDS
from afa_d2.data.readers.masks import encode_mask
from afa_d2.engine.detectron2_setup import initialize_detectron2

from ..helpers import (
    convert_to_train_ids,
    encode_rle_frame,
    save_image,
    write_bdd100k,
    write_cityscapes,
)


def read_labels_by_id(name):
    return {record["image_id"]: read_labels(record) for record in load_records(name)}


@pytest.mark.parametrize("authors_layout", [False, True])
@pytest.mark.parametrize("split", ["train", "val", "train_extra"])
def test_cityscapes_loads_from_unpacked_archives(datasets_root, split, authors_layout):
    ground_truth = write_cityscapes(datasets_root, split, authors_layout=authors_layout)
    expected = {stem: convert_to_train_ids(ids) for stem, ids in ground_truth.items()}
    np.testing.assert_equal(read_labels_by_id(f"afa_cityscapes_{split}"), expected)


def test_cityscapes_classes_match_cityscapesscripts():
    from cityscapesscripts.helpers.labels import labels

    official = [label for label in labels if not label.ignoreInEval]
    initialize_detectron2()
    metadata = MetadataCatalog.get("afa_cityscapes_val")
    assert metadata.stuff_classes == [label.name for label in official]
    assert metadata.stuff_colors == [label.color for label in official]
    assert metadata.label_space.values == tuple(label.id for label in official)


@pytest.mark.parametrize(
    "pattern, message",
    [
        ("gtFine", "cityscapes/gtFine/val.*gtFine_trainvaltest.zip"),
        ("leftImg8bit", "cityscapes/leftImg8bit/val.*leftImg8bit_trainvaltest.zip"),
        ("gtFine/val/valb", "valb_000001_000019_leftImg8bit.png.*gtFine_trainvaltest.zip"),
        ("leftImg8bit/val/valb", "valb_000001_000019_gtFine.*leftImg8bit_trainvaltest.zip"),
    ],
)
def test_missing_or_incomplete_archive_is_named_in_error(datasets_root, pattern, message):
    write_cityscapes(datasets_root, "val")
    shutil.rmtree(datasets_root / "cityscapes" / pattern)
    with pytest.raises(UserError, match=message):
        load_records("afa_cityscapes_val")


def test_auto_labels_are_masked_merged_and_thresholded(datasets_root):
    (stem,) = write_cityscapes(datasets_root, "train_extra", frames=1, size=(900, 64))
    auto_labels = np.full((900, 64), 7, np.uint8)
    coarse_labels = np.zeros((900, 64), np.uint8)
    confidence = np.full((900, 64), 128, np.uint8)
    auto_labels[100, 20] = 27  # a truck, so the coarse truck labels are merged
    auto_labels[5, 20] = 28  # a bus, but outside the valid region
    coarse_labels[850:860] = 27
    coarse_labels[200:210] = 28
    confidence[300:310] = 127
    directory = datasets_root / "cityscapes/refinement/train_extra/trainextraa"
    save_image(directory / f"{stem}_leftImg8bit.png", auto_labels)
    save_image(directory / f"{stem}_leftImg8bit_prob.png", confidence)
    save_image(next(datasets_root.rglob("*gtCoarse_labelIds.png")), coarse_labels)

    (record,) = load_records("afa_cityscapes_train_auto")
    expected = np.full((900, 64), 255, np.uint8)
    expected[15:840, 14:] = 0
    expected[100, 20] = 14
    expected[850:860] = 14
    expected[300:310] = 255
    np.testing.assert_array_equal(read_labels(record), expected)
    expected = convert_to_train_ids(auto_labels)
    expected[850:860] = 14
    expected[200:210] = 15
    np.testing.assert_array_equal(read_labels(record | {"skip_filtering": True}), expected)


@pytest.mark.parametrize(
    "images, masks",
    [
        ("images/10k/val", "labels/sem_seg/masks/val/{}.png"),
        ("images/10k/val", "labels/sem_seg/colormaps/val/{}.png"),
        ("images/10k/val", "labels/sem_seg/rles/sem_seg_val.json"),
        ("seg/images/val", "seg/labels/val/{}_train_id.png"),
        ("10k/val", "labels/val/{}_train_id.png"),
    ],
)
def test_every_bdd100k_layout_gives_the_same_labels(datasets_root, tmp_path, images, masks):
    ground_truth = write_bdd100k(tmp_path, "val")
    shutil.copytree(tmp_path / "bdd100k/images/10k/val", datasets_root / "bdd100k" / images)
    (datasets_root / "bdd100k" / masks).parent.mkdir(parents=True)
    for name, labels in ground_truth.items():
        content = encode_mask(labels, TRAIN_IDS if "colormaps" in masks else None)
        if masks.endswith(".json"):
            frames = [encode_rle_frame(stem, mask) for stem, mask in ground_truth.items()]
            content = json.dumps(frames).encode()
        (datasets_root / "bdd100k" / masks.format(name)).write_bytes(content)
    np.testing.assert_equal(read_labels_by_id("afa_bdd100k_val"), ground_truth)


def test_bdd100k_logs_defective_frames_once_and_pairs_the_rest(datasets_root, caplog):
    ground_truth = write_bdd100k(datasets_root, "val")
    masks = datasets_root / "bdd100k/labels/sem_seg/masks/val"
    for portrait in ("80a9e37d-e4548ac1", "9342e334-33d167eb"):
        save_image(
            datasets_root / f"bdd100k/images/10k/val/{portrait}.jpg", Image.new("RGB", (72, 128))
        )
    for name in ("80a9e37d-e4548ac1", "00000000-orphan"):
        save_image(masks / f"{name}.png", np.zeros((72, 128), np.uint8))
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            np.testing.assert_equal(read_labels_by_id("afa_bdd100k_val"), ground_truth)
    for name in ("80a9e37d", "9342e334", "00000000-orphan"):
        assert caplog.text.count(name) == 1
    (masks / f"{min(ground_truth)}.png").unlink()
    with pytest.raises(UserError, match=f"{min(ground_truth)}.jpg.*Unpack"):
        load_records("afa_bdd100k_val")


def test_real_camvid_has_expected_split_sizes_and_labels(shared_directory, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(shared_directory / "data"))
    sizes = [len(load_records(f"afa_camvid_{split}")) for split in ("train", "val", "test")]
    assert sizes == [367, 101, 233]
    record = load_records("afa_camvid_val")[0]
    stored = np.asarray(Image.open(record["sem_seg_file_name"]))
    np.testing.assert_array_equal(read_labels(record), np.where(stored == 11, 255, stored))


def test_dataset_registered_in_detectron2_catalog_is_read(tmp_path):
    mask = save_image(tmp_path / "mask.png", np.uint8([[0, 1, 9]]))
    DatasetCatalog.register("external", lambda: [{"file_name": "a.png", "sem_seg_file_name": mask}])
    MetadataCatalog.get("external").set(stuff_classes=["a", "b"], ignore_label=9)
    assert read_labels_by_id("external")["a"].tolist() == [[0, 1, 255]]
