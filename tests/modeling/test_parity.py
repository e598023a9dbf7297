"""The authors' outputs, losses and gradient, through the converter and DefaultPredictor.

They run on the GPU if there is one.
"""

from functools import cache

import numpy as np
import pytest
import torch
from detectron2.engine import DefaultPredictor

from afa_d2 import get_config
from afa_d2.checkpoint.convert import convert_checkpoint

IMAGENET = [
    "MODEL.PIXEL_MEAN",
    [123.675, 116.28, 103.53],
    "MODEL.PIXEL_STD",
    [58.395, 57.12, 57.375],
]
CONFIGS = {
    "dla34_ssr": "cityscapes/afa_dla34.yaml",
    "dla102x_cityscapes": "cityscapes/afa_dla102x.yaml",
    "dla169_bdd100k": "bdd100k/afa_dla169.yaml",
    "dla34_boundary": "bsds500/afa_dla34.yaml",
}


def relative_error(found, expected):
    found = torch.as_tensor(found).cpu().numpy()
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def predictor_of(parity_cases, tmp_path_factory):
    @cache
    def converted(case):
        folder = tmp_path_factory.mktemp(case)
        torch.save(parity_cases.authors_checkpoint(case), folder / "authors.ckpt")
        convert_checkpoint(folder / "authors.ckpt", folder / "ours.pth", get_config(CONFIGS[case]))
        return folder / "ours.pth"

    def build(case, *opts):
        fixed = ["MODEL.WEIGHTS", converted(case), "MODEL.PRECISION", "float32", *IMAGENET]
        return DefaultPredictor(get_config(CONFIGS[case], [*fixed, *opts]))

    return build


@pytest.mark.slow
@pytest.mark.parametrize("case", list(CONFIGS)[:3])
def test_outputs(parity_cases, predictor_of, case):
    arrays, predictor = parity_cases.load_case(case), predictor_of(case)
    keys = [key for key in arrays if "/logits/" in key]
    assert len(keys) >= 4
    for key in keys:
        size, _, settings = key.split("/")
        scales = [float(scale) for scale in settings.split("+") if scale != "flip"]
        predictor.model.network.scales, predictor.model.flip = scales[::-1], "flip" in settings
        found = predictor(arrays[f"{size}/image"][..., ::-1])["sem_seg"][:, ::5, ::5].cpu().numpy()
        expected = arrays[key]
        if settings == "1.0":
            found, expected = (x / np.linalg.norm(x, axis=0) for x in (found, expected))
        assert relative_error(found, expected) < 2e-3, key


def train_step(model, arrays):
    batch = [
        {"image": torch.tensor(image).permute(2, 0, 1), "sem_seg": torch.tensor(labels)}
        for image, labels in zip(arrays["train/images"], arrays["train/labels"], strict=True)
    ]
    losses = model.train()(batch)
    sum(losses.values()).backward()
    gradient = next(model.backbone.parameters()).grad
    assert relative_error(gradient, arrays["train/grad/first_conv"]) < 3e-2
    return {name: loss.item() for name, loss in losses.items()}


def authors_losses(arrays):
    return {key.split("/")[2]: float(x) for key, x in arrays.items() if "/loss/" in key}


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
def test_losses_and_gradient(parity_cases, predictor_of, checkpointing):
    arrays = parity_cases.load_case("dla34_ssr")
    opts = ["MODEL.SEM_SEG_HEAD.DROPOUT", 0.0, "MODEL.ACTIVATION_CHECKPOINTING", checkpointing]
    losses = train_step(predictor_of("dla34_ssr", *opts).model, arrays)
    found = {
        "main_loss": losses.pop("loss_bce") + losses.pop("loss_rmi"),
        "ocr_aux_loss": losses.pop("loss_coarse"),
        "scale_0_5": losses.pop("loss_scale_0.5"),
        "scale_1_0": losses.pop("loss_scale_1"),
        **{name.replace("loss_level", "dla_aux_loss"): loss for name, loss in losses.items()},
    }
    assert found == pytest.approx(authors_losses(arrays), rel=1e-4)


@pytest.mark.slow
def test_boundary_output_losses_and_gradient(parity_cases, predictor_of):
    arrays, predictor = parity_cases.load_case("dla34_boundary"), predictor_of("dla34_boundary")
    for size in ("even", "odd"):
        found = predictor(arrays[f"{size}/image"][..., ::-1])["boundary"]
        assert relative_error(found, arrays[f"{size}/boundary"]) < 2e-3
    losses = train_step(predictor.model, arrays)
    found = {"main_loss": losses.pop("loss_bce")}
    found |= {name.replace("loss_level", "dla_aux_loss"): loss for name, loss in losses.items()}
    assert found == pytest.approx(authors_losses(arrays), rel=1e-4)
