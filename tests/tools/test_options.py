"""An option that would have no effect is an error that names it."""

from types import SimpleNamespace

import pytest

import afa_d2
from afa_d2 import UserError
from afa_d2.cli import parse_arguments
from afa_d2.inference.writers import PredictionWriter

from ..helpers import run_cli

PREDICT = "predict a.png --weights w.pth --output out"
EXPORT = "export --weights w.pth --output m.onnx"
SCORE_MODEL = "score --dataset afa_camvid_val --weights w.pth"
SCORE_FILES = "score --dataset afa_camvid_val --predictions masks"


@pytest.mark.parametrize(
    "command, unused",
    [
        (PREDICT, "SOLVER.BASE_LR 0.1"),
        (PREDICT, "INPUT.CROP.SIZE [8,8]"),
        (PREDICT, "MODEL.WEIGHTS other.pth"),
        (PREDICT, "OUTPUT_DIR other"),
        (PREDICT, "DATASETS.FOLDER data"),
        (PREDICT, "DATALOADER.NUM_WORKERS 2"),
        (PREDICT, "TEST.SEGFIX True"),
        (EXPORT, "MODEL.PRECISION float16"),
        (f"{EXPORT} --flip", "TEST.FLIP False"),
        (SCORE_MODEL, "TEST.MOST_IMAGES 3"),
        (SCORE_MODEL, "TEST.PARTNER_WEIGHTS hha.pth"),
        (SCORE_MODEL, "--no-nms"),
        (SCORE_MODEL, "--overwrite"),
        (SCORE_FILES, "--config-file c.yaml"),
        (SCORE_FILES, "TEST.FLIP True"),
        ("train data --eval-only", "--minutes 3"),
        ("train data SOLVER.MAX_ITER 5", "--minutes 3"),
        ("train data OUTPUT_DIR a", "--output b"),
        ("train data", "--machine-rank 1"),
        ("train data", "--dist-url tcp://localhost:1"),
        ("train data", "TEST.PARTNER_WEIGHTS hha.pth"),
        ("distill data --weights w.pth --config-file c.yaml", "--size large"),
        ("distill data DISTILL.TEACHER a.pth", "--weights b.pth"),
        ("compare c.yaml --output out", "SEED 3"),
        ("convert a.ckpt b.pth --config-file c.yaml", "MODEL.WEIGHTS w.pth"),
        ("benchmark --config-file c.yaml", "TEST.TILE_SIZE 256"),
        ("benchmark --config-file c.yaml", "--overwrite"),
    ],
)
def test_unused_option_is_rejected(command, unused):
    with pytest.raises(SystemExit, match=f"{unused.split()[0]}.* would have no effect: "):
        parse_arguments(f"{command} {unused}".split())


@pytest.mark.parametrize(
    "command, override",
    [
        (PREDICT, "TEST.SCALES [0.5]"),
        (f"{PREDICT} --config-file c.yaml", "DATASETS.FOLDER data"),
        (SCORE_MODEL, "DATALOADER.NUM_WORKERS 2"),
        (SCORE_MODEL, "TEST.SEGFIX True"),
        ("train data --eval-only", "TEST.PARTNER_WEIGHTS hha.pth"),
        ("train data --minutes 3 --resume", "SOLVER.MAX_ITER 5"),
    ],
)
def test_used_override_is_accepted(command, override):
    assert parse_arguments(f"{command} {override}".split()).opts[-2:] == override.split()


def test_num_gpus_is_rejected_under_torchrun(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "run")
    with pytest.raises(SystemExit, match="--num-gpus would have no effect: torchrun"):
        parse_arguments(["train", "data", "--num-gpus", "2"])


@pytest.mark.parametrize(
    "unused",
    [
        "--threshold 0.5",
        "--boundaries soft",
        "--mat",
        "--also coco",
        "TEST.TILE_SIZE 128 INPUT.MIN_SIZE_TEST 64",
    ],
)
def test_predict_rejects_what_the_model_or_input_ignores(trained_run_directory, tmp_path, unused):
    arguments = [
        "--weights",
        trained_run_directory / "model_final.pth",
        "--output",
        tmp_path / "out",
    ]
    with pytest.raises(SystemExit, match=f"{unused.split()[0]} would have no effect"):
        run_cli("predict", tmp_path / "clip.mp4", *arguments, *unused.split())
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("boundaries", [None, "soft", "thin"])
def test_threshold_needs_binary_boundaries(boundaries):
    with pytest.raises(UserError, match=r"--threshold.*--boundaries binary"):
        PredictionWriter(SimpleNamespace(task="boundary"), boundaries=boundaries, threshold=0.3)


def test_split_needs_a_directory():
    with pytest.raises(SystemExit, match="--split test would have no effect"):
        run_cli(*SCORE_FILES.split(), "--split", "test")


def test_no_nms_needs_a_boundary_dataset(shapes_dataset):
    with pytest.raises(SystemExit, match="--no-nms would have no effect"):
        run_cli(
            "score",
            "--dataset",
            shapes_dataset,
            "--predictions",
            shapes_dataset / "val/masks",
            "--no-nms",
        )


def test_python_api_rejects_arguments_without_effect(
    trained_run_directory, shapes_dataset, tmp_path
):
    with pytest.raises(afa_d2.UserError, match=r"SOLVER\.BASE_LR in load would have no effect"):
        afa_d2.load(trained_run_directory, ["SOLVER.BASE_LR", 0.1])
    with pytest.raises(afa_d2.UserError, match="split test would have no effect"):
        afa_d2.evaluate(trained_run_directory, "afa_camvid_val", split="test")
    with pytest.raises(afa_d2.UserError, match="minutes would have no effect"):
        afa_d2.train(shapes_dataset, tmp_path, minutes=1, opts=["SOLVER.MAX_ITER", 2])
