"""An output directory and an ONNX export of format 2 keep working.

``formats/v2_run/`` holds what the release wrote, and is never edited: ``run/`` from
``afa-d2 train data --output run``, ``model.onnx`` from its best checkpoint, and
``predictions.npz``, which has both models' results for two images.
"""

import json
import shutil

import numpy as np
import pytest
import torch

import afa_d2

from ..helpers import ROOT, read_directory_contents, run_cli

SAMPLE_DIRECTORY = ROOT / "tests/formats/v2_run"
FLOAT32 = ["MODEL.PRECISION", "float32"]


@pytest.fixture
def run_directory(tmp_path, monkeypatch):
    """A copy of the run. Its config names the dataset relative to the working directory."""
    shutil.copytree(SAMPLE_DIRECTORY, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "run"


def resume_run():
    run_cli("train", "data", "--output", "run", "--resume", "MODEL.DEVICE", "cpu")


@pytest.mark.parametrize("weights", ["run/model_best.pth", "model.onnx"])
def test_stored_model_reproduces_its_predictions(weights):
    expected = np.load(SAMPLE_DIRECTORY / "predictions.npz")
    predictor = afa_d2.load(SAMPLE_DIRECTORY / weights, FLOAT32)
    for case in ("small", "large"):
        result = predictor(expected[f"image/{case}"])
        prefix = f"{weights.rpartition('.')[2]}/{case}"
        assert list(result.class_names) == ["background", "disc", "box", "triangle"]
        np.testing.assert_allclose(result.confidence, expected[f"{prefix}/confidence"], atol=1e-3)
        assert np.mean(result.labels == expected[f"{prefix}/labels"]) > 0.999


def test_resuming_finished_stored_run_changes_no_file(run_directory):
    expected = read_directory_contents(run_directory)
    resume_run()
    assert read_directory_contents(run_directory) == expected


def test_interrupted_stored_run_resumes_to_its_final_weights(run_directory):
    expected = torch.load(run_directory / "model_final.pth", weights_only=True)
    (run_directory / "model_final.pth").unlink()
    resume_run()
    actual = torch.load(run_directory / "model_final.pth", weights_only=True)
    assert actual["run"] == expected["run"]
    assert actual["data"] == expected["data"]
    # The tolerance is for other CPUs' rounding. An iteration moves weights by about 3e-4.
    torch.testing.assert_close(actual["model"], expected["model"], rtol=1e-4, atol=2e-5)
    log = (run_directory / "log.txt").read_text()
    assert "model_0000057.pth" in log.rpartition("Resumed from")[2]
    assert "changed" not in log


def test_evaluation_keeps_stored_scores(run_directory):
    scores_path = run_directory / "inference/afa_folder_val/scores.json"
    expected = json.loads(scores_path.read_text())
    command = ["train", "data", "--output", "run", "--eval-only", "--resume", "MODEL.DEVICE", "cpu"]
    run_cli(*command, "TEST.SCALES", [0.5])
    assert json.loads(scores_path.read_text()) == expected
    actual = afa_d2.evaluate(afa_d2.load(run_directory / "model_best.pth"), "data")
    assert actual["mIoU"] == pytest.approx(expected["mIoU"], abs=0.05)
