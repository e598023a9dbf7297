"""Every config key either takes effect or is rejected."""

import numpy as np
import pytest
import torch
import yaml
from detectron2.config import get_cfg
from detectron2.modeling import build_model

import afa_d2
from afa_d2 import UserError, get_config
from afa_d2.config.io import dump_config, parse_config
from afa_d2.config.nodes import flatten_config
from afa_d2.data.augmentation import Augmentation
from afa_d2.solver.lr_scheduler import compute_learning_rate

from ..helpers import ROOT, build_tiny_config, make_random_batch, run_cli, save_image

# Detectron2 keys that are read, or whose non-default value matches the actual behaviour.
SUPPORTED_KEYS = """
    VERSION OUTPUT_DIR SEED CUDNN_BENCHMARK GLOBAL.HACK TEST.EVAL_PERIOD DATASETS.TRAIN
    DATASETS.TEST MODEL.PIXEL_MEAN
    DATALOADER.NUM_WORKERS DATALOADER.ASPECT_RATIO_GROUPING DATALOADER.FILTER_EMPTY_ANNOTATIONS
    INPUT.CROP.ENABLED INPUT.CROP.SIZE INPUT.CROP.TYPE INPUT.FORMAT INPUT.RANDOM_FLIP
    INPUT.MIN_SIZE_TEST INPUT.MAX_SIZE_TEST INPUT.MIN_SIZE_TRAIN INPUT.MAX_SIZE_TRAIN
    INPUT.MIN_SIZE_TRAIN_SAMPLING MODEL.DEVICE MODEL.META_ARCHITECTURE MODEL.WEIGHTS
    MODEL.PIXEL_STD MODEL.BACKBONE.NAME MODEL.BACKBONE.FREEZE_AT MODEL.SEM_SEG_HEAD.NAME
    MODEL.SEM_SEG_HEAD.IGNORE_VALUE MODEL.SEM_SEG_HEAD.NUM_CLASSES MODEL.SEM_SEG_HEAD.CONVS_DIM
    MODEL.SEM_SEG_HEAD.COMMON_STRIDE MODEL.SEM_SEG_HEAD.NORM MODEL.SEM_SEG_HEAD.LOSS_WEIGHT
    SOLVER.LR_SCHEDULER_NAME SOLVER.MAX_ITER SOLVER.BASE_LR SOLVER.BASE_LR_END SOLVER.MOMENTUM
    SOLVER.NESTEROV SOLVER.WEIGHT_DECAY SOLVER.WEIGHT_DECAY_NORM SOLVER.WEIGHT_DECAY_BIAS
    SOLVER.GAMMA SOLVER.STEPS SOLVER.WARMUP_FACTOR SOLVER.WARMUP_ITERS SOLVER.WARMUP_METHOD
    SOLVER.CHECKPOINT_PERIOD SOLVER.IMS_PER_BATCH SOLVER.BIAS_LR_FACTOR SOLVER.AMP.ENABLED
    SOLVER.CLIP_GRADIENTS.ENABLED SOLVER.CLIP_GRADIENTS.CLIP_TYPE SOLVER.CLIP_GRADIENTS.CLIP_VALUE
    SOLVER.CLIP_GRADIENTS.NORM_TYPE TEST.PRECISE_BN.ENABLED TEST.PRECISE_BN.NUM_ITER
"""


def test_unsupported_detectron2_keys_are_rejected():
    for key, default in flatten_config(get_cfg()).items():
        if key not in SUPPORTED_KEYS.split():
            values_by_type = {bool: not default, str: f"{default}x", list: [7], tuple: (7,)}
            changed_value = (
                values_by_type[type(default)] if type(default) in values_by_type else default + 1
            )
            with pytest.raises(UserError, match=f"{key} would have no effect"):
                get_config("base.yaml", [key, changed_value])


@pytest.mark.parametrize(
    "opts, message",
    [
        (["SOLVER.WARMUP_METHOD", "burnin"], "one of linear, constant"),
        (["SOLVER.STEPS", "(5,)"], "does nothing while SOLVER.LR_SCHEDULER_NAME"),
        (["SOLVER.NESTEROV", "true"], "does nothing while SOLVER.OPTIMIZER"),
        (["INPUT.MAX_SIZE_TEST", 500], "does nothing while INPUT.MIN_SIZE_TEST"),
        (["SOLVER.MAX_ITER", 0], "numbers from 1"),
        (["SOLVER.MAX_ITER", 2.5], "Cannot set"),
        (["SOLVER.BASE_LR", -1], "numbers from 0"),
        (["SOLVER.BASE_LRR", 1], "Did you mean SOLVER.BASE_LR"),
        (["TEST.SCALES", "[5000]"], "up to 8"),
        (["INPUT.CROP.SIZE", "[100000,100000]"], "up to 8192"),
        (["SOLVER.IMS_PER_BATCH", 100_000], "up to 4096"),
        (["SOLVER.IMS_PER_BATCH", 4096, "INPUT.CROP.SIZE", [999, 999]], "over the limit"),
        (["MODEL.DEVICE", "cuda:64"], "MODEL.DEVICE cpu"),
        (["MODEL.DEVICE", "gpu"], "cpu, cuda"),
        (["MODEL.SEM_SEG_HEAD.NORM", "LN"], "one of SyncBN"),
        (["MODEL.SEM_SEG_HEAD.IGNORE_VALUE", 0], "is a class"),
        (["MODEL.SEM_SEG_HEAD.NAME", "SemSegFPNHead"], "SemanticSegmentor"),
    ],
)
def test_invalid_setting_exits_before_training(build_train_arguments, tmp_path, opts, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}"):
        run_cli("train", *build_train_arguments(tmp_path, *opts))
    assert not (tmp_path / "config.yaml").exists()


def test_load_validates_overrides(trained_run_directory):
    with pytest.raises(UserError, match="up to 8"):
        afa_d2.load(trained_run_directory / "model_final.pth", ["TEST.SCALES", "[5000]"])


@pytest.mark.parametrize(
    "key, text, expected",
    [
        ("INPUT.HUE_JITTER", "0", 0.0),
        ("OUTPUT_DIR", "2024", "2024"),
        ("OUTPUT_DIR", "007", "007"),
        ("OUTPUT_DIR", "1.10", "1.10"),
        ("OUTPUT_DIR", "2024-01-02", "2024-01-02"),
        ("OUTPUT_DIR", "'~/run'", "/somewhere/run"),
        ("SOLVER.MAX_ITER", "1e3", 1000),
        ("SOLVER.BASE_LR", "1e-4", 0.0001),
        ("TEST.FLIP", "true", True),
        ("TEST.SCALES", "2", [2]),
    ],
)
def test_value_parses_identically_from_command_line_file_and_saved_config(
    tmp_path, monkeypatch, key, text, expected
):
    monkeypatch.setenv("HOME", "/somewhere")
    nested = "".join(f"\n{'  ' * depth}{part}:" for depth, part in enumerate(key.split(".")))
    (tmp_path / "own.yaml").write_text(f"_BASE_: camvid/afa_r18.yaml{nested} {text}\n")
    overridden_cfg = get_config("camvid/afa_r18.yaml", [key, text])
    for cfg in (
        overridden_cfg,
        get_config(tmp_path / "own.yaml"),
        parse_config(dump_config(overridden_cfg)),
    ):
        assert repr(flatten_config(cfg)[key]) == repr(expected)


@pytest.mark.parametrize(
    "opts, expected_sizes",
    [
        ([], {(40, 80)}),
        (["INPUT.MIN_SIZE_TRAIN", "(20,800)"], {(20, 40), (800, 1600)}),
        (["INPUT.MIN_SIZE_TRAIN", "(100,)", "INPUT.MAX_SIZE_TRAIN", 120], {(60, 120)}),
        (["INPUT.MAX_SIZE_TRAIN", 60], {(30, 60)}),
        (
            ["INPUT.MIN_SIZE_TRAIN", "(20,22)", "INPUT.MIN_SIZE_TRAIN_SAMPLING", "range"],
            {(20, 40), (21, 42), (22, 44)},
        ),
    ],
)
def test_training_sizes_follow_detectron2_semantics(opts, expected_sizes):
    no_crop_opts = ["INPUT.CROP.ENABLED", False, "INPUT.SCALE_RANGE", [1, 1]]
    augmentation = Augmentation.from_config(
        get_config("camvid/afa_r18.yaml", [*no_crop_opts, *opts])
    )
    rng = np.random.default_rng(0)
    assert {
        tuple(augmentation.sample_geometry((40, 80), rng, None)[1]) for _ in range(30)
    } == expected_sizes


def test_loss_weight_and_cosine_schedule_are_applied():
    total_losses = []
    for weight in (1, 3):
        torch.manual_seed(0)
        model = build_model(build_tiny_config("MODEL.SEM_SEG_HEAD.LOSS_WEIGHT", weight))
        total_losses.append(sum(model(make_random_batch(2, 64, 64)).values()).item())
    assert total_losses[1] == pytest.approx(3 * total_losses[0], rel=1e-5)
    cfg = build_tiny_config("SOLVER.LR_SCHEDULER_NAME", "WarmupCosineLR", "SOLVER.MAX_ITER", 30)
    assert compute_learning_rate(cfg, 10) == pytest.approx(0.75 * cfg.SOLVER.BASE_LR)


@pytest.mark.parametrize(
    "trunk, opts, expected_mean",
    [
        ("resnet18.a1_in1k", [], [123.675, 116.28, 103.53]),
        ("resnet18", ["INPUT.FORMAT", "BGR"], [103.53, 116.28, 123.675]),
        ("tf_mobilenetv3_small_075.in1k", [], [127.5] * 3),
        ("tf_efficientnet_b0.ap_in1k", [], [127.5] * 3),
        ("tf_efficientnet_b0.in1k", [], [123.675, 116.28, 103.53]),
        ("tf_mobilenetv3_small_075", ["MODEL.PIXEL_MEAN", [1, 2, 3]], [1, 2, 3]),
    ],
)
def test_pixel_mean_defaults_to_trunk_pretraining_statistics(trunk, opts, expected_mean):
    model = build_model(build_tiny_config("MODEL.BACKBONE.TRUNK", trunk, *opts))
    assert model.pixel_mean.flatten().tolist() == pytest.approx(expected_mean)


def test_format_1_config_loads_despite_unused_keys(tmp_path):
    content = yaml.safe_load((ROOT / "tests/formats/v1/config.yaml").read_text())
    content["INPUT"]["MIN_SIZE_TRAIN"], content["SOLVER"]["WARMUP_METHOD"] = [512], "burnin"
    content["DATALOADER"]["SAMPLER_TRAIN"], content["MODEL"]["SEM_SEG_HEAD"]["NORM"] = "Other", ""
    content["SOLVER"]["RESCALE_INTERVAL"] = False  # only in Detectron2's main branch
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(content))
    for cfg in get_config(tmp_path / "config.yaml"), parse_config(yaml.safe_dump(content)):
        assert (cfg.INPUT.MIN_SIZE_TRAIN, cfg.SOLVER.WARMUP_METHOD) == ((0,), "constant")
        assert (cfg.MODEL.SEM_SEG_HEAD.NORM, cfg.INPUT.FIT) == ("SyncBN", "stretch")


@pytest.mark.parametrize("target", [".", "..", "../sibling"])
def test_symlink_loop_is_reported(trained_run_directory, tmp_path, target):
    save_image(tmp_path / "in/a/x.png", np.zeros((4, 4), np.uint8))
    (tmp_path / "in/sibling").mkdir()
    (tmp_path / "in/sibling/back").symlink_to("../a")
    (tmp_path / "in/a/link").symlink_to(target)
    with pytest.raises(SystemExit, match="makes a loop"):
        run_cli(
            "predict",
            "--weights",
            trained_run_directory / "model_final.pth",
            tmp_path / "in",
            "--output",
            tmp_path,
        )


def test_self_referencing_symlink_fails_only_that_file(trained_run_directory, tmp_path):
    save_image(tmp_path / "in/a.png", np.zeros((4, 4), np.uint8))
    (tmp_path / "in/b.png").symlink_to("b.png")
    output_directory = tmp_path / "in/out"
    with pytest.raises(SystemExit, match=r"Cannot read .*b\.png"):
        run_cli(
            "predict",
            "--weights",
            trained_run_directory / "model_final.pth",
            tmp_path / "in",
            "--output",
            output_directory,
        )
    assert (output_directory / "a.png").exists()
