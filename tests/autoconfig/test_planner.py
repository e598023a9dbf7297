"""Auto-configuration from dataset statistics and hardware."""

import json

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import afa_d2
from afa_d2 import get_config
from afa_d2.data import build_train_loader, sample_cache
from afa_d2.engine.plan import make_plan

from ..helpers import HYBRID, run_cli, save_image

# Overrides for a tiny model. They omit the keys that auto-configuration sets.
SMALL_MODEL_OPTS = ["MODEL.WEIGHTS", "", "MODEL.PRECISION", "float32", "SEED", 0, *HYBRID]
SMALL_MODEL_OPTS += ["MODEL.BACKBONE.FROZEN_BLOCKS", 4, "MODEL.NECK.WIDTHS", [8, 8]]


def write_dataset(
    root,
    draw_mask,
    size=(96, 128),
    zoom=1,
    image_count=14,
    class_names=("ground", "first", "second"),
):
    """Write masks filled by ``draw_mask(labels, rng)``, and low-contrast images of them."""
    rng = np.random.default_rng(0)
    for index in range(image_count):
        labels = np.zeros(size, np.uint8)
        draw_mask(labels, rng)
        labels = labels.repeat(zoom, 0).repeat(zoom, 1)
        split_directory = root / ("val" if index < 2 else "train")
        save_image(split_directory / f"masks/{index}.png", labels, compress_level=1)
        save_image(split_directory / f"images/{index}.jpg", np.dstack([100 + 30 * labels] * 3))
    (root / "classes.txt").write_text("\n".join(class_names))
    return root


def draw_discs(labels, rng, radius=12):
    for label in (1, 2, 1, 2):
        cv2.circle(labels, rng.integers(labels.shape[::-1]).tolist(), radius, label, -1)


def draw_street(labels, rng):
    labels[: rng.integers(20, 40)] = 1
    labels[40:, (x := rng.integers(120)) : x + 3] = 2


def draw_lungs(labels, rng):
    for label, x in ((1, 32), (2, 96)):
        cv2.circle(labels, (x + int(rng.integers(-4, 5)), int(rng.integers(44, 53))), 20, label, -1)


def plan_on_cpu(root, *opts):
    return make_plan(None, ["DATASETS.FOLDER", root, "MODEL.DEVICE", "cpu", *opts])


@pytest.mark.parametrize(
    "draw_mask, expects_rotation, expects_flip",
    [(draw_discs, True, True), (draw_street, False, True), (draw_lungs, False, False)],
)
def test_rotation_and_flip_are_enabled_only_for_invariant_labels(
    tmp_path, draw_mask, expects_rotation, expects_flip
):
    cfg = plan_on_cpu(write_dataset(tmp_path, draw_mask)).cfg
    assert (cfg.INPUT.ROTATION == 180) == expects_rotation
    assert (cfg.INPUT.RANDOM_FLIP == "horizontal", cfg.TEST.FLIP) == (expects_flip, expects_flip)


def test_natural_images_are_downsampled_but_orthomosaics_and_thin_structures_are_not(tmp_path):
    def draw_cracks(labels, rng):
        for label in (1, 2):
            cv2.line(labels, *rng.integers(900, size=(2, 2)).tolist(), label, 3)

    natural_cfg = plan_on_cpu(
        write_dataset(tmp_path / "a", draw_street, zoom=10, image_count=8)
    ).cfg
    assert natural_cfg.INPUT.MIN_SIZE_TEST == natural_cfg.INPUT.MIN_SIZE_TRAIN[0] == 384
    orthomosaic_cfg = plan_on_cpu(
        write_dataset(tmp_path / "b", draw_discs, (96, 96), zoom=10, image_count=8)
    ).cfg
    assert (orthomosaic_cfg.INPUT.MIN_SIZE_TEST, orthomosaic_cfg.TEST.SCALES) == (0, [1.0])
    thin_cfg = plan_on_cpu(
        write_dataset(tmp_path / "c", draw_cracks, (960, 1280), image_count=8)
    ).cfg
    assert (thin_cfg.INPUT.MIN_SIZE_TEST, thin_cfg.TEST.SCALES) == (0, [1.25])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, expected_size, expects_rotation",
    [("CamVid", 450, False), ("Dubai", 0, True), ("Nuclei", 0, True)],
)
def test_resolution_and_rotation_for_real_datasets(
    shared_directory, tmp_path, name, expected_size, expects_rotation
):
    from benchmarks.real_data import prepare_real_datasets

    cfg = plan_on_cpu(
        prepare_real_datasets(shared_directory / "data", tmp_path)[name].directory
    ).cfg
    assert (cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.ROTATION == 180) == (expected_size, expects_rotation)
    assert cfg.INPUT.RANDOM_FLIP == "horizontal"


def test_overrides_take_precedence_and_model_depends_on_device(shapes_dataset, monkeypatch):
    plan = plan_on_cpu(shapes_dataset, "INPUT.CROP.SIZE", [32, 48], "MODEL.LOSS.CLASS_WEIGHTS", [])
    assert (plan.cfg.INPUT.CROP.SIZE, plan.cfg.MODEL.LOSS.CLASS_WEIGHTS) == ([32, 48], [])
    assert "Your own INPUT.CROP.SIZE" in " ".join(plan.rationale)
    assert "small_patch14_dinov2" in plan.cfg.MODEL.BACKBONE.TRUNK and plan.minutes == 10
    assert plan_on_cpu(shapes_dataset, "SOLVER.MAX_ITER", 5).minutes is None
    for opts in (["MODEL.WEIGHTS", ""], ["MODEL.BACKBONE.TRUNK", "resnet50"]):
        backbone_cfg = plan_on_cpu(shapes_dataset, *opts).cfg.MODEL.BACKBONE
        assert backbone_cfg.TRUNK.startswith("resnet") and backbone_cfg.FROZEN_BLOCKS == 0
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    model_cfg = plan_on_cpu(shapes_dataset, "MODEL.DEVICE", "cuda").cfg.MODEL
    assert "vit_base" in model_cfg.BACKBONE.TRUNK and model_cfg.SEM_SEG_HEAD.NAME == "OCRHead"
    assert model_cfg.SCALE_FUSION.NAME.endswith("Rendering")


@pytest.mark.slow
def test_stored_resolution_applies_to_prediction_evaluation_and_fine_tuning(tmp_path):
    dataset_root = write_dataset(tmp_path / "data", draw_street)
    predictor = afa_d2.train(dataset_root, tmp_path / "timed", minutes=0.01, opts=SMALL_MODEL_OPTS)
    stored_cfg = get_config(tmp_path / "timed/config.yaml")
    assert (stored_cfg.TEST.MOST_IMAGES, stored_cfg.INPUT.MIN_SIZE_TEST) == (1, 120)
    assert "1 of the 2 images" in (tmp_path / "timed/plan.txt").read_text()

    # Prediction and evaluation read INPUT.MIN_SIZE_TEST from the checkpoint.
    image = np.asarray(Image.open(dataset_root / "val/images/0.jpg").resize((1280, 960)))
    input_sizes = []
    predictor.network.backbone.register_forward_pre_hook(
        lambda _, x: input_sizes.append(x[0].shape[2:])
    )
    assert predictor(image).labels.shape == (960, 1280) and set(input_sizes) == {(128, 160)}
    weights_opts = ["MODEL.WEIGHTS", tmp_path / "timed/model_best.pth"]
    run_cli("train", dataset_root, "--output", tmp_path / "scored", "--eval-only", *weights_opts)
    scores = json.loads((tmp_path / "scored/inference/afa_folder_val/scores.json").read_text())
    assert scores["mIoU"] == afa_d2.evaluate(predictor, dataset_root)["mIoU"]
    detectron2_cfg = get_config("folder/afa_r18.yaml", weights_opts)
    assert (detectron2_cfg.INPUT.MIN_SIZE_TEST, detectron2_cfg.MODEL.NECK.WIDTHS) == (120, [8, 8])
    fine_tuned = afa_d2.train(
        dataset_root, tmp_path / "tuned", opts=[*weights_opts, "SOLVER.MAX_ITER", 1]
    )
    assert fine_tuned.cfg.MODEL.BACKBONE.TRUNK == "test_vit"


@pytest.mark.parametrize(
    "minutes, opts, expected_frozen_blocks",
    [(4, [], 12), (10, [], 8), (None, ["SOLVER.MAX_ITER", 100], 12)],
)
def test_transformer_blocks_are_unfrozen_only_in_long_runs(
    shapes_dataset, minutes, opts, expected_frozen_blocks
):
    plan = make_plan(
        None, ["DATASETS.FOLDER", shapes_dataset, "MODEL.DEVICE", "cpu", *opts], minutes
    )
    assert expected_frozen_blocks == plan.cfg.MODEL.BACKBONE.FROZEN_BLOCKS


def test_large_images_are_decoded_once_and_crops_do_not_depend_on_cache_size(tmp_path, monkeypatch):
    dataset_root, opened_paths = write_dataset(tmp_path, draw_street, zoom=10, image_count=6), []

    def open_and_record(record, ranges, open_sample=sample_cache.open_sample):
        opened_paths.append(record["file_name"])
        return open_sample(record, ranges)

    def load_crops(cache_gb):
        opts = ["DATALOADER.DECODED_GB", cache_gb, "DATALOADER.NUM_WORKERS", 0, "SEED", 0]
        loader = build_train_loader(plan_on_cpu(dataset_root, *opts).cfg)
        batches = loader.iterate_from(0)
        return [next(batches)[0]["image"] for _ in range(3)], loader.dataset.mapper.sample_cache

    monkeypatch.setattr(sample_cache, "open_sample", open_and_record)
    cached_crops, cache = load_crops(1.0)
    assert len(opened_paths) == len(set(opened_paths)) == 4
    # Samples are cached at the size that the largest training scale requires.
    assert cache.store.used_bytes == 4 * 538 * 717 * 4
    torch.testing.assert_close(load_crops(1e-9)[0], cached_crops, rtol=0, atol=0)
    assert len(opened_paths) > 8
