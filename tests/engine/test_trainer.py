import json
import math

import pytest
import torch
from detectron2.modeling import build_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import afa_d2
from afa_d2 import UserError, get_config
from afa_d2.checkpoint.format import read_checkpoint
from afa_d2.data.label_space import build_unnamed_label_space
from afa_d2.solver.lr_scheduler import compute_learning_rate

from ..helpers import (
    TINY,
    build_tiny_config,
    build_tiny_model,
    compute_reference_scores,
    read_validation_scores,
    run_cli,
    save_image,
    save_model,
    write_bdd100k,
    write_cityscapes,
)


def test_training_logs_metrics_and_saves_best_checkpoint(trained_run_directory):
    rows = [
        json.loads(line)
        for line in (trained_run_directory / "metrics.json").read_text().splitlines()
    ]
    logged_scores = [row["afa_folder_val/mIoU"] for row in rows]
    assert [row["iteration"] for row in rows] == [9, 19]
    assert torch.load(trained_run_directory / "model_best.pth")["score"] == max(logged_scores)
    assert {"loss_bce", "loss_rmi", "lr"} < rows[0].keys()
    assert rows[-1]["loss_bce"] < rows[0]["loss_bce"]
    assert "| triangle " in (trained_run_directory / "log.txt").read_text()
    tags = EventAccumulator(str(trained_run_directory)).Reload().Tags()
    assert "afa_folder_val/sample_0" in tags["images"] and "loss_rmi" in tags["scalars"]


def test_default_recipe_converges(converged_run_directory):
    assert (
        read_validation_scores(converged_run_directory)["mIoU"] > 55
    )  # predicting only background gives 18


def test_eval_only_reproduces_final_scores_and_preserves_config(
    trained_run_directory, build_train_arguments
):
    path = trained_run_directory / "inference/afa_folder_val/scores.json"
    before = path.read_text(), (trained_run_directory / "config.yaml").read_text()
    path.unlink()
    run_cli("train", "--eval-only", "--resume", *build_train_arguments(trained_run_directory))
    assert (path.read_text(), (trained_run_directory / "config.yaml").read_text()) == before


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_mixed_precision_trains(build_train_arguments, tmp_path, precision):
    # The loss scale starts high, so float16 skips its first steps.
    run_cli(
        "train",
        *build_train_arguments(tmp_path, "MODEL.PRECISION", precision, "SOLVER.MAX_ITER", 8),
    )
    checkpoint = torch.load(tmp_path / "model_final.pth")
    assert min(state["step"] for state in checkpoint["optimizer"]["state"].values()) >= 2
    initial_bias = -math.log(3)
    assert (checkpoint["model"]["sem_seg_head.classifier.bias"] - initial_bias).abs().min() > 1e-5
    assert f"torch.{precision};" in (tmp_path / "log.txt").read_text()
    assert bool(checkpoint["grad_scaler"]) == (precision == "float16")
    assert checkpoint["model"]["sem_seg_head.classifier.weight"].dtype == torch.float32


def test_cityscapes_learning_rate_matches_reference_schedule():
    cfg = get_config("cityscapes/afa_dla102x.yaml")

    def compute_expected_lr(epoch):
        return 1e-4 + (0.01 - 1e-4) * (1 - (epoch + 1) / 375) ** 0.9

    assert compute_learning_rate(cfg, 0) == pytest.approx(0.01 * compute_expected_lr(0))
    assert compute_learning_rate(cfg, 500) == pytest.approx(0.505 * compute_expected_lr(1))
    for epoch in (3, 200, 374):
        for position in (20, 2950):
            iteration = (epoch * 2975 + position) // 8
            assert compute_learning_rate(cfg, iteration) == pytest.approx(
                compute_expected_lr(epoch)
            )


@pytest.mark.parametrize(
    "name", ["cityscapes/afa_dla102x", "cityscapes/afa_dla102x_trainval", "bdd100k/afa_dla169"]
)
def test_one_gpu_recipes_differ_only_in_accumulation_and_checkpointing(name):
    multi_gpu_cfg, single_gpu_cfg = get_config(f"{name}.yaml"), get_config(f"{name}_1gpu.yaml")
    assert single_gpu_cfg.SOLVER.ACCUMULATION_STEPS > 1
    single_gpu_cfg.SOLVER.ACCUMULATION_STEPS, single_gpu_cfg.MODEL.ACTIVATION_CHECKPOINTING = (
        1,
        False,
    )
    single_gpu_cfg.OUTPUT_DIR = multi_gpu_cfg.OUTPUT_DIR
    assert single_gpu_cfg == multi_gpu_cfg


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cityscapes/afa_dla102x", "bdd100k/afa_dla169"])
def test_paper_recipes_train_evaluate_and_write_submission(datasets_root, tmp_path, name):
    dataset = name.split("/")[0]
    for split in ("train", "val", "test"):
        {"cityscapes": write_cityscapes, "bdd100k": write_bdd100k}[dataset](
            datasets_root, split, 40
        )
    write_cityscapes(datasets_root, "train_extra")
    arguments = ["train", "--config-file", f"{name}.yaml", *TINY, "OUTPUT_DIR", tmp_path]
    run_cli(*arguments, "DATALOADER.CLASS_UNIFORM.TILE", 64, "TEST.PERIODIC_SCALES", [])
    run_cli(*arguments, "--eval-only", "--resume", "DATASETS.TEST", f"('afa_{dataset}_test',)")
    actual = json.loads((tmp_path / f"inference/afa_{dataset}_val/scores.json").read_text())
    expected = compute_reference_scores(tmp_path / "model_final.pth", f"afa_{dataset}_val")
    assert actual["mIoU"] == pytest.approx(expected["mIoU"], rel=1e-3)
    assert (tmp_path / f"inference/afa_{dataset}_test/submission.zip").exists()


@pytest.mark.slow
def test_classifiers_are_replaced_only_in_fine_tuning_and_logged(
    trained_run_directory, datasets_root, tmp_path
):
    for split in ("train", "val"):
        write_bdd100k(datasets_root, split)
    dataset_opts = [
        "DATASETS.TRAIN",
        "('afa_bdd100k_train',)",
        "DATASETS.TEST",
        "('afa_bdd100k_val',)",
    ]
    source_weights = trained_run_directory / "model_final.pth"
    arguments = [
        "train",
        "--config-file",
        "folder/demo.yaml",
        *TINY,
        *dataset_opts,
        "MODEL.WEIGHTS",
        source_weights,
    ]
    with pytest.raises(SystemExit, match="does not fit"):
        run_cli(*arguments, "--eval-only", "OUTPUT_DIR", tmp_path)
    run_cli(*arguments, "OUTPUT_DIR", tmp_path, "SOLVER.BASE_LR", 0.0)
    log = (tmp_path / "log.txt").read_text()
    assert f"Fine-tuning from {source_weights}" in log and "sem_seg_head.classifier" in log
    before, after = (
        torch.load(path)["model"] for path in (source_weights, tmp_path / "model_final.pth")
    )
    assert torch.equal(*(state["sem_seg_head.pixels.conv.weight"] for state in (before, after)))
    assert len(after["sem_seg_head.classifier.bias"]) == 19


def test_fine_tuning_inherits_input_fit_in_trainer_and_build_model(shapes_dataset, tmp_path):
    cfg = build_tiny_config("INPUT.FIT", "stretch")
    weights = save_model(
        tmp_path / "model.pth", build_tiny_model(), cfg, build_unnamed_label_space(11)
    )
    cfg = get_config(
        "folder/demo.yaml", [*TINY, "DATASETS.FOLDER", shapes_dataset, "MODEL.WEIGHTS", weights]
    )
    trainer = afa_d2.Trainer(cfg)
    assert trainer.cfg.INPUT.FIT == "stretch"
    assert trainer.model.network.stretch and build_model(cfg).network.stretch


@pytest.mark.slow
def test_run_that_padded_stretched_weights_resumes_padded(build_train_arguments, tmp_path):
    """Version 0.2.0 stored such runs without being given INPUT.FIT."""
    run_cli("train", *build_train_arguments(tmp_path / "source", "INPUT.FIT", "stretch"))
    arguments = build_train_arguments(tmp_path / "run", "MODEL.WEIGHTS", tmp_path / "source")
    run_cli("train", *arguments, "INPUT.FIT", "pad", "SOLVER.MAX_ITER", 1)
    run_cli("train", *arguments, "--resume", "SOLVER.MAX_ITER", 2)
    assert read_checkpoint(tmp_path / "run/model_final.pth").config().INPUT.FIT == "pad"


def test_invalid_label_error_names_file(datasets_root, tmp_path):
    for split in ("train", "val"):
        labels_by_name = write_bdd100k(datasets_root, split)
    path = next(datasets_root.rglob("train00001*.png"))
    save_image(path, labels_by_name[min(labels_by_name)] * 0 + 19)
    arguments = ["--config-file", "bdd100k/afa_dla169.yaml", *TINY, "OUTPUT_DIR", tmp_path / "run"]
    with pytest.raises(SystemExit, match=f"{path.name} holds label 19"):
        run_cli("train", *arguments)


@pytest.mark.parametrize(
    "opts, message",
    [
        (["MODEL.NOPE", 1], "MODEL.NOPE"),
        (["SOLVER.MAX_ITER"], "pairs"),
        (["OUTPUT_DIR", "None"], "OUTPUT_DIR has no value"),
        (["SOLVER.REFERENCE_WORLD_SIZE", 8], "any number of GPUs"),
    ],
)
def test_invalid_override_raises(opts, message):
    with pytest.raises(UserError, match=message):
        get_config("camvid/afa_dla34.yaml", opts)


def test_config_file_does_not_execute_code(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(f"SEED: !!python/object/apply:os.mkdir ['{tmp_path / 'ran'}']\n")
    with pytest.raises(UserError, match="not a valid config"):
        get_config(path)
    assert not (tmp_path / "ran").exists()
