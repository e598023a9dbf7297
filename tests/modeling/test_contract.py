"""The contract that every packaged model meets, at its full size."""

import numpy as np
import onnxruntime
import pytest
import torch
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model
from PIL import Image

from afa_d2 import get_config
from afa_d2.checkpoint.format import read_checkpoint
from afa_d2.checkpoint.loading import load_model
from afa_d2.data.formats.registration import resolve_dataset_name
from afa_d2.data.readers.boundaries import BOUNDARY

from ..helpers import (
    TWO_CLASSES,
    compute_reference_scores,
    list_distinct_model_configs,
    make_random_batch,
    make_random_image,
    read_validation_scores,
    run_cli,
    save_model,
)


@pytest.mark.slow
@pytest.mark.parametrize("name", list_distinct_model_configs())
def test_odd_sized_image_trains_all_parameters_and_checkpoint_round_trips(name, tmp_path):
    cfg = get_config(name, [*TWO_CLASSES, "TEST.SCALES", [0.3, 0.5], "TEST.FLIP", False])
    model = build_model(cfg)
    batch = make_random_batch(1, 37, 50, classes=2)
    losses = model(batch)
    sum(losses.values()).backward()
    assert all(loss.isfinite() for loss in losses.values())
    unused_names = [key for key, x in model.named_parameters() if x.grad is None]
    may_freeze = cfg.MODEL.BACKBONE.FROZEN_BLOCKS or cfg.MODEL.BACKBONE.NORM == "FrozenBN"
    assert unused_names == [
        key for key, x in model.named_parameters() if may_freeze and not x.requires_grad
    ]
    assert all(x.grad.isfinite().all() for x in model.parameters() if x.requires_grad)

    save_model(tmp_path / "model.pth", model, cfg, BOUNDARY)
    checkpoint = read_checkpoint(tmp_path / "model.pth")
    loaded = load_model(checkpoint.config(["MODEL.DEVICE", "cpu"]), checkpoint)
    (tmp_path / "model.pth").unlink()
    with torch.no_grad():
        expected = model.eval()(batch)[0][cfg.MODEL.TASK]
        actual = loaded.eval()(batch)[0][cfg.MODEL.TASK]
    assert expected.shape[-2:] == (37, 50)
    assert expected.isfinite().all()
    assert torch.equal(actual, expected)


SMALL_TRUNK_OPTS = ["MODEL.BACKBONE.TRUNK", "test_resnet", "MODEL.SEM_SEG_HEAD.COMMON_STRIDE", 16]
# Narrow models that together cover every kind of backbone, neck, node, head and scale fusion.
FAMILIES = {
    "cityscapes/afa_fcn_r50.yaml": [
        "MODEL.BACKBONE.TRUNK",
        "test_resnet",
        "MODEL.NECK.WIDTHS",
        [16],
    ],
    "cityscapes/afa_unet.yaml": ["MODEL.BACKBONE.WIDTH", 4, "MODEL.NECK.MULTIPLE_FUSION", "paper"],
    "cityscapes/hrnet_w48.yaml": ["MODEL.BACKBONE.TRUNK", "hrnet_w18_small"],
    "cityscapes/bpnet_s3_w32.yaml": ["MODEL.BACKBONE.WIDTH", 8],
    "table7/cbam.yaml": SMALL_TRUNK_OPTS,
    "table7/swap.yaml": [*SMALL_TRUNK_OPTS, "TEST.FLIP", True],
    "table7/both.yaml": SMALL_TRUNK_OPTS,
    "table7/hma.yaml": [*SMALL_TRUNK_OPTS, "MODEL.NECK.NODE", "CA", "TEST.SCALES", [0.5, 1.0]],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_trains_evaluates_predicts_and_exports(name, shapes_dataset, tmp_path):
    train_opts = ["SOLVER.MAX_ITER", 2, "SOLVER.IMS_PER_BATCH", 2, "INPUT.CROP.SIZE", [64, 64]]
    train_opts += [
        "MODEL.WEIGHTS",
        "",
        "MODEL.PRECISION",
        "float32",
        "MODEL.DEVICE",
        "cpu",
        "SEED",
        0,
    ]
    data_opts = ["DATASETS.FOLDER", shapes_dataset, "OUTPUT_DIR", tmp_path]
    run_cli("train", "--config-file", name, *FAMILIES[name], *train_opts, *data_opts)
    expected = compute_reference_scores(
        tmp_path / "model_final.pth", resolve_dataset_name(shapes_dataset)
    )
    assert {key: read_validation_scores(tmp_path)[key] for key in expected} == pytest.approx(
        expected, abs=0.05
    )

    weights = tmp_path / "model_final.pth"
    image = shapes_dataset / "val/images/000.png"
    run_cli("predict", "--weights", weights, image, "--output", tmp_path / "out", "--attention")
    predictor = DefaultPredictor(read_checkpoint(weights).config(["MODEL.DEVICE", "cpu"]))
    logits = predictor(np.asarray(Image.open(image))[..., ::-1])["sem_seg"]
    np.testing.assert_array_equal(Image.open(tmp_path / "out/000.png"), logits.argmax(0))

    run_cli("export", "--weights", weights, "--output", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for size in [(1, 1), (131, 301)]:
        pixels = make_random_image(np.random.default_rng(0), size)
        (actual,) = session.run(["sem_seg"], {"image": pixels})
        expected = predictor(pixels[..., ::-1])["sem_seg"].numpy()
        assert np.linalg.norm(actual - expected) < 1e-3 * np.linalg.norm(expected)
