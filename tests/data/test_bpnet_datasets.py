"""CamVid's original release and PASCAL-Context."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from afa_d2 import UserError
from afa_d2.data import get_label_space, load_records, read_labels
from afa_d2.data.datasets.camvid import get_standard_split

from ..helpers import TINY, make_random_image, read_scores, run_cli, save_image


def test_standard_split_is_derived_from_frame_name(shared_directory):
    for split, count in {"train": 367, "val": 101, "test": 233}.items():
        frames = list((shared_directory / "data/CamVid" / split).iterdir())
        assert [get_standard_split(path.stem) for path in frames] == [split] * count


def test_original_color_masks_agree_with_segnet_labels(shared_directory, datasets_root):
    shutil.copytree(shared_directory / "data/samples/camvid", datasets_root / "CamVid")
    for split, count in {"train": 2, "val": 1}.items():
        records = load_records(f"afa_camvid_original_{split}")
        assert len(records) == count and records == load_records(f"afa_camvid_{split}")
        for record in records:
            name = f"data/CamVid/{split}annot/{record['image_id']}.png"
            segnet_labels = np.asarray(Image.open(shared_directory / name))
            labels = read_labels(record)
            assert labels.shape == (720, 960)
            assert (labels[1::2, 1::2] == segnet_labels)[segnet_labels != 11].mean() > 0.97


def test_repackaged_camvid_groups_colors_and_ignores_unknown_ones(datasets_root):
    colors = [(128, 0, 0), (64, 192, 0), (128, 0, 192), (192, 0, 192), (0, 0, 0), (9, 9, 200)]
    pixels = np.array([colors], np.uint8)
    save_image(datasets_root / "CamVid/test/0006R0_f00930.png", pixels)
    save_image(datasets_root / "CamVid/test_labels/0006R0_f00930_L.png", pixels)
    (record,) = load_records("afa_camvid_test")
    assert read_labels(record).tolist() == [[1, 1, 3, 10, 255, 255]]
    # In a prediction, an unknown colour means another palette, and would silently lower the score.
    prediction_directory = save_image(datasets_root / "saved/0006R0_f00930.png", pixels).parent
    with pytest.raises(SystemExit, match=r"no class: \(9, 9, 200\)"):
        run_cli("score", "--dataset", "afa_camvid_test", "--predictions", prediction_directory)


RAW_IDS = np.array([[2, 458, 284, 431, 1, 9]], np.uint16).repeat(6, 0)
MASK_VALUES = np.array([[1, 59, 37, 0, 0, 2]], np.uint8).repeat(6, 0)


def write_pascal_context(root, uses_mat_files):
    for split, names in {"train": ["2008_01", "2008_02"], "val": ["2009_03"]}.items():
        list_path = (
            root
            / "ImageSets"
            / ("Main" if uses_mat_files else "SegmentationContext")
            / f"{split}.txt"
        )
        list_path.parent.mkdir(parents=True, exist_ok=True)
        list_path.write_bytes(("\ufeff" + "\r\n\r\n".join(names) + "\r\n").encode())
        for name in [*names, "2010_unlisted"]:
            save_image(
                root / f"JPEGImages/{name}.jpg",
                make_random_image(np.random.default_rng(0), RAW_IDS.shape),
            )
            if uses_mat_files:
                (root / "trainval").mkdir(exist_ok=True)
                savemat(root / f"trainval/{name}.mat", {"LabelMap": RAW_IDS})
            else:
                save_image(root / f"SegmentationClassContext/{name}.png", MASK_VALUES)


@pytest.mark.parametrize("root, uses_mat_files", [("VOCdevkit/VOC2010", False), ("VOC2010", True)])
def test_pascal_context_has_59_or_60_classes_from_mat_or_png(datasets_root, root, uses_mat_files):
    write_pascal_context(datasets_root / root, uses_mat_files)
    expected = {59: [0, 58, 36, 255, 255, 1], 60: [1, 59, 37, 0, 0, 2]}
    for class_count, labels in expected.items():
        name = f"afa_pascal_context_{class_count}_train"
        assert [read_labels(record)[0].tolist() for record in load_records(name)] == [labels] * 2
        names = get_label_space(name).names
        assert len(names) == class_count
        assert [names[label] for label in labels[:3]] == ["aeroplane", "wood", "person"]
    Path(load_records("afa_pascal_context_59_val")[0]["sem_seg_file_name"]).unlink()
    with pytest.raises(UserError, match=r"2009_03.*trainval\.tar\.gz"):
        load_records("afa_pascal_context_59_val")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bpnet_s4", "bpnet_s4_60"])
def test_pascal_context_offline_scores_match_training_scores(datasets_root, tmp_path, name):
    write_pascal_context(datasets_root / "VOC2010", uses_mat_files=True)
    opts = [*TINY, "MODEL.BACKBONE.WIDTH", 4, "OUTPUT_DIR", tmp_path]
    run_cli("train", "--config-file", f"pascal_context/{name}.yaml", *opts)
    (expected,) = tmp_path.glob("inference/*/scores.json")
    images = datasets_root / "VOC2010/JPEGImages"
    masks = tmp_path / "masks"
    run_cli("predict", "--weights", tmp_path / "model_final.pth", images, "--output", masks)
    actual = tmp_path / "actual.json"
    run_cli("score", "--dataset", expected.parent.name, "--predictions", masks, "--json", actual)
    assert read_scores(actual) == read_scores(expected)
