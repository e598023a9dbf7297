"""Archiving of results with other settings, and resolution of a run directory to a checkpoint."""

import json
import shutil

import pytest

import afa_d2
from afa_d2.checkpoint.format import read_checkpoint
from afa_d2.distillation.teacher import read_teacher

from ..helpers import ROOT, read_directory_contents, run_cli


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The working directory, with a released ``run`` and its ``data`` of 3 validation images."""
    shutil.copytree(ROOT / "tests/formats/v2_run", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read_results(directory):
    return [json.loads(path.read_text()) for path in sorted(directory.rglob("scores.json"))]


@pytest.mark.slow
def test_eval_only_keeps_one_result_per_setting(workspace):
    command = ["train", "--eval-only", "--config-file", "run/config.yaml", "MODEL.WEIGHTS", "run"]
    original_files = read_directory_contents(workspace / "run/inference/afa_folder_val")
    variants = [
        ("TEST.SCALES", [0.5]),
        ("TEST.SCALES", [0.5, 1.0]),
        ("TEST.TILE_SIZE", 256),
        ("INPUT.MIN_SIZE_TEST", 96),
    ]
    for key, value in [*variants, ("TEST.SCALES", [0.5, 1])]:
        run_cli(*command, key, value)
    assert read_directory_contents(workspace / "run/inference/afa_folder_val") == original_files
    results = read_results(workspace / "run/inference")[1:]
    for result, (key, value) in zip(results, variants, strict=True):
        assert (result["settings"][key], result["image_count"]) == (value, 3)
    assert results[0]["mIoU"] != results[1]["mIoU"]


def test_output_directory_contains_latest_result_and_archives_others(workspace):
    report = workspace / "report"
    expected = {}
    for flip in (False, True, False):
        model = afa_d2.load("run", ["TEST.FLIP", flip])
        expected[flip] = afa_d2.evaluate(model, "data", output=report)["mIoU"]
        assert json.loads((report / "scores.json").read_text())["mIoU"] == expected[flip]
    actual = [(result["settings"]["TEST.FLIP"], result["mIoU"]) for result in read_results(report)]
    assert sorted(actual) == sorted(expected.items())
    assert len(list(report.rglob("confusion.png"))) == 2

    for kind in ("images", "masks"):
        (workspace / "data/val" / kind / "002.png").unlink()
    afa_d2.evaluate(model, "data", output=report)
    afa_d2.evaluate("model.onnx", "data", output=report)
    assert sorted(result["image_count"] for result in read_results(report)) == [2, 2, 3, 3]


def test_offline_evaluation_archives_previous_result(workspace):
    run_cli("predict", "--weights", "run", "data/val/images", "--output", "masks")
    for predictions in ("masks", "data/val/masks", "data/val/masks"):
        run_cli("score", "--dataset", "data", "--predictions", predictions, "--output", "report")
    previous, latest = read_results(workspace / "report")
    assert previous["mIoU"] < latest["mIoU"] == 100
    assert previous["settings"]["predictions"] == str((workspace / "masks").resolve())


def test_run_directory_resolves_to_best_then_final_checkpoint(workspace):
    assert afa_d2.load("run").cfg.MODEL.WEIGHTS == "run/model_best.pth"
    assert read_teacher("run").path == "run/model_best.pth"
    cfg = afa_d2.get_config("run/config.yaml", ["MODEL.WEIGHTS", "run"])
    assert cfg.MODEL.WEIGHTS.endswith("run/model_best.pth")
    (workspace / "run/model_best.pth").unlink()
    assert read_checkpoint("run").path == "run/model_final.pth"
    (workspace / "run/model_final.pth").unlink()
    with pytest.raises(afa_d2.UserError, match=r"neither model_best\.pth.*model_0000057\.pth"):
        afa_d2.load("run")


def test_segfix_does_not_depend_on_dataset_path(workspace):
    expected = afa_d2.evaluate("run", "data")
    shutil.copytree("data", "like_cityscapes")
    model = afa_d2.load("run", ["TEST.SEGFIX", True])
    assert afa_d2.evaluate(model, "like_cityscapes") == expected
