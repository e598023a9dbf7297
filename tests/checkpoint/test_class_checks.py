"""Consistency of a checkpoint with a dataset, and matching of predictions to images."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import afa_d2
from afa_d2.data import build_train_loader, load_records
from afa_d2.data.file_matching import assign_image_names, match_files

from ..helpers import build_tiny_config, read_validation_scores, run_cli, save_image

REORDERED_CLASSES, UNRELATED_CLASSES = "background\nbox\ndisc\ntriangle\n", "a\nb\nc\nd\n"


@pytest.fixture
def dataset_copy(shapes_dataset, tmp_path):
    return shutil.copytree(shapes_dataset, tmp_path / "data")


@pytest.mark.parametrize(
    "classes, message", [(REORDERED_CLASSES, "another order"), (UNRELATED_CLASSES, "its classes")]
)
@pytest.mark.parametrize("operation", ["resume", "eval-only", "score weights", "score predictions"])
def test_class_mismatch_raises(
    trained_run_directory, dataset_copy, tmp_path, classes, message, operation
):
    run_directory, weights = (
        shutil.copytree(trained_run_directory, tmp_path / "run"),
        trained_run_directory / "model_final.pth",
    )
    run_cli(
        "predict", "--weights", weights, dataset_copy / "val/images", "--output", tmp_path / "masks"
    )
    (dataset_copy / "classes.txt").write_text(classes)
    train_arguments = [
        "train",
        dataset_copy,
        "--config-file",
        run_directory / "config.yaml",
        "--output",
        run_directory,
    ]
    arguments = {
        "resume": [*train_arguments, "--resume", "SOLVER.MAX_ITER", 1000],
        "eval-only": [*train_arguments, "--eval-only", "MODEL.WEIGHTS", weights],
        "score weights": ["score", "--dataset", dataset_copy, "--weights", weights],
        "score predictions": [
            "score",
            "--dataset",
            dataset_copy,
            "--predictions",
            tmp_path / "masks",
        ],
    }
    with pytest.raises(SystemExit, match=message):
        run_cli(*arguments[operation])


@pytest.mark.slow
def test_fine_tuning_matches_classifier_rows_by_class_name(
    trained_run_directory, dataset_copy, build_train_arguments, tmp_path
):
    (dataset_copy / "classes.txt").write_text("Box\nnew\nbackground\nother\n")
    opts = ["MODEL.WEIGHTS", trained_run_directory / "model_final.pth", "SOLVER.BASE_LR", 0]
    run_cli(
        "train", *build_train_arguments(tmp_path / "run", "DATASETS.FOLDER", dataset_copy, *opts)
    )
    before, after = (
        torch.load(directory / "model_final.pth")["model"]
        for directory in (trained_run_directory, tmp_path / "run")
    )
    for key in (
        "sem_seg_head.classifier.weight",
        "sem_seg_head.coarse.1.weight",
        "stage_heads.0.weight",
    ):
        is_equal_row = (after[key][:, None] == before[key]).flatten(2).all(2)
        assert is_equal_row.nonzero().tolist() == [[0, 2], [2, 0]]


@pytest.mark.slow
def test_resume_reports_changed_dataset_but_not_moved_dataset(
    dataset_copy, build_train_arguments, tmp_path
):
    def resume_run(max_iter, directory):
        opts = ["DATASETS.FOLDER", directory, "SOLVER.MAX_ITER", max_iter]
        run_cli("train", "--resume", *build_train_arguments(tmp_path / "run", *opts))
        return (tmp_path / "run/log.txt").read_text()

    resume_run(1, dataset_copy)
    moved_root = dataset_copy.rename(tmp_path / "moved")
    assert "has changed" not in resume_run(2, moved_root)
    mask_path = moved_root / "train/masks/000.png"
    save_image(
        mask_path, np.asarray(Image.open(mask_path))[::-1]
    )  # the same number of pixels in each class
    assert "afa_folder_train had 6 images then, and has 6" in (log := resume_run(3, moved_root))
    assert "scored again" not in log
    for subdirectory in ("images", "masks"):
        (moved_root / f"val/{subdirectory}/000.png").unlink()
    assert "afa_folder_val had 3 images then, and has 2" in (log := resume_run(4, moved_root))
    assert "model_best.pth is scored again" in log


def test_two_dataset_directories_are_registered_independently(shapes_dataset, dataset_copy):
    (dataset_copy / "classes.txt").write_text(UNRELATED_CLASSES)
    first_cfg, second_cfg = (
        build_tiny_config("DATASETS.FOLDER", directory)
        for directory in (shapes_dataset, dataset_copy)
    )
    for cfg, directory in ((first_cfg, shapes_dataset), (second_cfg, dataset_copy)):
        assert Path(next(iter(build_train_loader(cfg)))[0]["file_name"]).is_relative_to(directory)
        assert Path(load_records(cfg.DATASETS.TEST[0])[0]["file_name"]).is_relative_to(directory)


@pytest.fixture
def sequence_dataset(dataset_copy):
    """The validation images as seq0/000.png, seq1/000.png and seq2/000.png."""
    for path in list(dataset_copy.glob("val/*/*.png")):
        (path.parent / f"seq{int(path.stem)}").mkdir()
        path.rename(path.parent / f"seq{int(path.stem)}/000.png")
    return dataset_copy


@pytest.mark.parametrize("case", ["val split", "extra inputs", "per sequence", "ground truth"])
def test_predictions_with_duplicate_stems_score_same_as_evaluation(
    converged_run_directory, sequence_dataset, tmp_path, case
):
    predict_arguments, output_directory = (
        ["predict", "--weights", converged_run_directory / "model_final.pth"],
        tmp_path / "out",
    )
    if case == "per sequence":
        for directory in sequence_dataset.glob("val/images/*"):
            run_cli(*predict_arguments, directory, "--output", output_directory / directory.name)
    elif case != "ground truth":
        extra_inputs = [sequence_dataset / "train/images"] * (case == "extra inputs")
        run_cli(
            *predict_arguments,
            sequence_dataset / "val/images",
            *extra_inputs,
            "--output",
            output_directory,
        )
    prediction_directory = (
        sequence_dataset / "val/masks" if case == "ground truth" else output_directory
    )
    run_cli(
        "score",
        "--dataset",
        sequence_dataset,
        "--predictions",
        prediction_directory,
        "--json",
        tmp_path / "s.json",
    )
    expected = (
        100 if case == "ground truth" else read_validation_scores(converged_run_directory)["mIoU"]
    )
    assert json.loads((tmp_path / "s.json").read_text())["mIoU"] == pytest.approx(
        expected, abs=0.02
    )


def test_one_prediction_is_not_matched_to_several_images(sequence_dataset, tmp_path):
    save_image(tmp_path / "out/000.png", np.zeros((64, 64), np.uint8))
    with pytest.raises(SystemExit, match="no prediction for seq0_000_png, seq1_000_png"):
        run_cli("score", "--dataset", sequence_dataset, "--predictions", tmp_path / "out")


@given(
    st.sets(st.from_regex(r"([ab]/){0,2}(a_)?[xX](_png)?\.(png|jpg)", fullmatch=True), min_size=1)
)
def test_match_files_inverts_assign_image_names(paths):
    images = [f"/data/{path}" for path in paths]
    results = [Path(f"/results/{name}.png") for name in assign_image_names(images)]
    assert match_files(images[::-1], results) == results[::-1]


def test_evaluate_matches_class_names_case_insensitively(converged_run_directory, dataset_copy):
    (dataset_copy / "classes.txt").write_text("Background\nDISC\nbox\ntriangle\n")
    actual = afa_d2.evaluate(converged_run_directory / "model_final.pth", dataset_copy)
    assert actual["IoU-DISC"] == read_validation_scores(converged_run_directory)["IoU-disc"]
