"""``DATASETS.FOLDER`` and ``afa-d2 check-data``."""

import os
import shutil

import numpy as np
import pytest
import torch
from detectron2.engine import DefaultPredictor
from PIL import Image

from afa_d2 import UserError, get_config
from afa_d2.data import load_records, read_labels, scan
from afa_d2.data.formats.registration import resolve_dataset_name
from afa_d2.tools.demo import CLASSES
from afa_d2.visualization.drawing import colorize

from ..helpers import TINY, run_cli, save_image


@pytest.fixture
def dataset_directory(shapes_dataset, tmp_path):
    return shutil.copytree(shapes_dataset, tmp_path / "data")


def run_check_data(dataset_directory):
    opts = ["DATASETS.FOLDER", dataset_directory, "OUTPUT_DIR", dataset_directory.parent / "out"]
    run_cli("check-data", "--config-file", "folder/afa_dla34.yaml", *TINY, *opts)


def test_junk_files_letter_case_and_color_masks_do_not_change_labels(
    shapes_dataset, dataset_directory
):
    def read_train_labels(root):
        cfg = get_config("folder/afa_dla34.yaml", ["DATASETS.FOLDER", root])
        assert cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES == 4
        return [read_labels(record) for record in load_records(cfg.DATASETS.TRAIN[0])]

    for path in (dataset_directory / "train/masks").iterdir():
        save_image(path, colorize(np.asarray(Image.open(path)), list(CLASSES.values())))
    images = dataset_directory / "train/images"
    save_image(images / "001.JPG", Image.open(images / "001.png"))
    (images / "001.png").unlink()
    for name in (".DS_Store", "._000.png", "Thumbs.db", "__MACOSX/000.png"):
        (images / name).parent.mkdir(exist_ok=True)
        (images / name).write_bytes(b"junk")
    (dataset_directory / "train").rename(dataset_directory / "Train")
    np.testing.assert_equal(read_train_labels(dataset_directory), read_train_labels(shapes_dataset))


def test_any_config_accepts_a_dataset_directory(shapes_dataset):
    cfg = get_config("cityscapes/afa_dla102x.yaml", ["DATASETS.FOLDER", shapes_dataset])
    assert (resolve_dataset_name(shapes_dataset, "train"),) == cfg.DATASETS.TRAIN
    assert cfg.DATASETS.EXTRA == ()
    assert cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES == 4


@pytest.mark.slow
def test_more_than_255_classes_train_and_predict(dataset_directory, tmp_path):
    (dataset_directory / "classes.txt").write_text("".join(f"c{n}\n" for n in range(300)))
    for path in dataset_directory.glob("*/masks/*"):
        save_image(path, np.uint16([255, 299, 0, 65535])[np.asarray(Image.open(path))])
    opts = [
        "DATASETS.FOLDER",
        dataset_directory,
        "OUTPUT_DIR",
        tmp_path / "run",
        "SOLVER.MAX_ITER",
        1,
    ]
    run_cli("train", "--config-file", "folder/demo.yaml", *TINY, *opts)
    weights = tmp_path / "run/model_final.pth"
    saved = torch.load(weights)
    saved["model"]["sem_seg_head.classifier.bias"][299] = 100
    torch.save(saved, weights)
    run_cli(
        "predict",
        "--weights",
        weights,
        dataset_directory / "val/images/000.png",
        "--output",
        tmp_path,
    )
    assert np.unique(Image.open(tmp_path / "000.png")).tolist() == [299]


def test_check_data_reports_frequencies_writes_previews_and_caches_scan(
    dataset_directory, capsys, monkeypatch
):
    run_check_data(dataset_directory)
    masks = np.stack([Image.open(path) for path in (dataset_directory / "train/masks").iterdir()])
    output = capsys.readouterr().out
    assert f" {100 * (masks == 1).mean():.2f} |" in output and "64×64 (6)" in output
    assert Image.open(dataset_directory.parent / "out/classes.jpg").width > 4 * 64
    assert Image.open(dataset_directory.parent / "out/augmented_samples.jpg").width > 6 * 64
    monkeypatch.setattr(scan, "_scan_record", None)
    run_check_data(dataset_directory)


def test_all_errors_are_reported_together_and_stop_training(
    dataset_directory, build_train_arguments, tmp_path
):
    masks = dataset_directory / "train/masks"
    save_image(masks / "000.png", np.full((64, 64), 9, np.uint8))
    save_image(masks / "001.png", Image.new("RGB", (64, 64), (1, 2, 3)))
    save_image(masks / "002.png", np.zeros((64, 64), np.uint8), format="JPEG")
    (masks / "003.png").rename(masks / "lonely.png")
    save_image(dataset_directory / "train/images/004.png", np.zeros((32, 64), np.uint8))
    save_image(masks / "004.png", np.zeros((64, 32), np.uint8))
    (dataset_directory / "val/images/000.png").write_text("not an image")
    with pytest.raises(SystemExit) as check_error:
        run_check_data(dataset_directory)
    for expected in [
        "000.png holds label 9",
        "001.png holds colours that belong to no class: (1, 2, 3)",
        "002.png is a JPEG",
        "lonely.png has no image",
        "EXIF",
        f"Cannot read {dataset_directory / 'val/images/000.png'}",
    ]:
        assert expected in str(check_error.value)
    with pytest.raises(SystemExit) as train_error:
        run_cli(
            "train", *build_train_arguments(tmp_path / "run", "DATASETS.FOLDER", dataset_directory)
        )
    assert str(train_error.value) == str(check_error.value)


@pytest.mark.parametrize(
    "text", [None, "object", "background\nobject", "background 0 0 0\nobject 255 255 255"]
)
def test_binary_masks_need_at_most_class_names(dataset_directory, text):
    expected = [
        np.asarray(Image.open(x)) > 0 for x in sorted(dataset_directory.glob("val/masks/*"))
    ]
    for path in dataset_directory.glob("*/masks/*"):
        save_image(path, (np.asarray(Image.open(path)) > 0) * np.uint8(255))
    (dataset_directory / "classes.txt").unlink()
    if text:
        (dataset_directory / "classes.txt").write_text(text)
    np.testing.assert_equal(
        list(map(read_labels, load_records(resolve_dataset_name(dataset_directory)))), expected
    )


def test_dataset_report_is_logged_and_saved(trained_run_directory):
    report = (trained_run_directory / "data.txt").read_text()
    assert "masks in train/masks for train/images" in report and "Images: 6 train, 3 val." in report
    assert all(
        line in (trained_run_directory / "log.txt").read_text() for line in report.splitlines()
    )


def test_single_class_training_set_raises(dataset_directory, build_train_arguments, tmp_path):
    for path in dataset_directory.glob("train/masks/*"):
        save_image(path, np.ones((64, 64), np.uint8))
    with pytest.raises(SystemExit, match="only one class"):
        run_cli(
            "train", *build_train_arguments(tmp_path / "run", "DATASETS.FOLDER", dataset_directory)
        )


def test_class_without_pixels_warns(dataset_directory, capsys):
    (dataset_directory / "classes.txt").write_text("Meine Klassen\n" + "\n".join(CLASSES))
    run_check_data(dataset_directory)
    assert f"No training pixel is of the class {[*CLASSES][-1]}" in capsys.readouterr().out


def test_unreadable_subdirectory_is_reported(dataset_directory, monkeypatch, capsys):
    locked = dataset_directory / "train/images/more"
    locked.mkdir()

    def scandir(path=".", original=os.scandir):  # root bypasses permissions
        if str(path) == str(locked):
            raise PermissionError(13, "Permission denied", str(path))
        return original(path)

    monkeypatch.setattr(os, "scandir", scandir)
    run_check_data(dataset_directory)
    output = capsys.readouterr().out
    assert f"{locked} cannot be read" in output and "No problems" not in output


def test_evaluation_writes_confusion_matrix_and_failure_cases(trained_run_directory):
    output_directory = trained_run_directory / "inference/afa_folder_val"
    assert Image.open(output_directory / "confusion.png").width > 300
    montage = np.asarray(Image.open(output_directory / "worst_images.jpg")).astype(int)
    errors = montage[:, -70:]
    assert len(montage) > 3 * 64 and (errors[..., 0] - errors[..., 1] > 150).mean() > 0.01


@pytest.mark.slow
def test_model_weights_option_fine_tunes_any_architecture(
    trained_run_directory, dataset_directory, tmp_path
):
    (dataset_directory / "classes.txt").write_text("a\nb\nc\nd\ne\n")
    arguments = ["--config-file", "folder/afa_dla34.yaml", "DATASETS.FOLDER", dataset_directory]
    opts = ["SOLVER.MAX_ITER", 1, "INPUT.CROP.SIZE", [64, 64], "OUTPUT_DIR", tmp_path / "run"]
    run_cli("train", *arguments, *opts, "MODEL.WEIGHTS", trained_run_directory / "model_final.pth")
    cfg = get_config("folder/afa_dla34.yaml", ["MODEL.WEIGHTS", tmp_path / "run/model_final.pth"])
    assert cfg.MODEL.BACKBONE.TRUNK == "test_resnet"
    assert DefaultPredictor(cfg)(np.zeros((5, 6, 3), np.uint8))["sem_seg"].shape == (5, 5, 6)


def test_folder_config_requires_dataset_directory():
    with pytest.raises(UserError, match=r"DATASETS\.FOLDER"):
        get_config("folder/afa_dla34.yaml")
