"""The documented timm trunk families, frozen blocks, and layer-wise learning rates."""

import numpy as np
import pytest
import timm
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.modeling import SEM_SEG_HEADS_REGISTRY, build_model
from onnxruntime import InferenceSession
from safetensors.torch import save_file

import afa_d2
from afa_d2 import UserError
from afa_d2.data.datasets.camvid import CAMVID
from afa_d2.engine import train_step
from afa_d2.modeling import Head, TimmBackbone
from afa_d2.solver.build import build_optimizer
from afa_d2.solver.muon import Muon, orthogonalize, select_muon_parameters

from ..helpers import HYBRID, build_tiny_config, build_tiny_model, make_random_batch

RECIPE = "camvid/afa_r18.yaml"
FAMILIES = [
    *("test_resnet", "test_efficientnet", "test_convnext", "mobilenetv3_small_050", "regnetx_002"),
    *("swin_tiny_patch4_window7_224", "swinv2_tiny_window8_256", "pvt_v2_b0"),
    *("test_vit", "deit_tiny_distilled_patch16_224", "eva02_tiny_patch14_224"),
    *("vit_small_patch14_reg4_dinov2", "vit_small_patch16_dinov3"),
]


@pytest.mark.parametrize("trunk", FAMILIES)
def test_each_trunk_family_trains_all_parameters_and_predicts_any_size(trunk):
    model = build_model(build_tiny_config(*HYBRID, "MODEL.BACKBONE.TRUNK", trunk, name=RECIPE))
    sum(model(make_random_batch(2, 64, 96)).values()).backward()
    unused_names = [
        name for name, x in model.named_parameters() if x.requires_grad and x.grad is None
    ]
    assert unused_names == []  # unused parameters would hang DDP
    with torch.no_grad():
        for size in ((9, 20), (75, 141)):
            logits = model.eval()(make_random_batch(1, *size))[0]["sem_seg"]
            assert logits.shape == (11, *size)
            assert logits.isfinite().all()


@pytest.mark.parametrize("size", [(64, 64), (64, 192), (144, 208)])
def test_transformer_runs_on_equal_independent_windows(size):
    backbone = build_tiny_model(*HYBRID, "MODEL.BACKBONE.WINDOW", 64, name=RECIPE).backbone
    images = torch.randn(2, 3, *size)
    with torch.no_grad():
        features = backbone(images)["level4"]
        assert features.shape[2:] == (size[0] // 16, size[1] // 16)
        # The size and position of one window, in patches.
        height = {64: 4, 144: 3}[size[0]]
        width = 4
        top = height if size[0] > 64 else 0
        left = width if size[1] > 64 else 0
        window = images[1:, :, 16 * top : 16 * (top + height), 16 * left : 16 * (left + width)]
        (expected,) = backbone.trunk.forward_intermediates(
            window, 1, norm=True, intermediates_only=True
        )
    actual = features[1:, :, top : top + height, left : left + width]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_frozen_blocks_are_not_optimized_and_layer_decay_applies():
    opts = ["MODEL.BACKBONE.FROZEN_BLOCKS", 3, "SOLVER.LAYER_DECAY", 0.5, "SOLVER.BASE_LR", 1.0]
    opts += ["SOLVER.BACKBONE_LR_FACTOR", 0.1, "SOLVER.DETAIL_LR_FACTOR", 0.3]
    cfg = build_tiny_config(*HYBRID, *opts, name=RECIPE)
    model = build_model(cfg)
    groups = build_optimizer(cfg, model).param_groups
    learning_rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}

    def get_learning_rates(module):
        return {learning_rates.get(x) for x in module.parameters()}

    trunk = model.backbone.trunk
    assert [get_learning_rates(x) for x in trunk.blocks] == [{None}] * 3 + [{0.025}, {0.05}, {0.1}]
    assert get_learning_rates(trunk.patch_embed) == {None}
    assert trunk.pos_embed not in learning_rates
    assert get_learning_rates(trunk.norm) == {0.1}
    assert get_learning_rates(model.backbone.detail) == {0.3}
    assert get_learning_rates(model.neck) == {1.0}
    frozen = build_model(
        build_tiny_config(*HYBRID, "MODEL.BACKBONE.FROZEN_BLOCKS", 12, name=RECIPE)
    )
    assert not any(x.requires_grad for x in frozen.backbone.trunk.parameters())


def test_hybrid_backbone_loads_pretrained_weights_of_both_trunks(tmp_path):
    opts = ["MODEL.WEIGHTS", "afa://imagenet"]
    sources = {}
    for key, name in (("TRUNK_FILE", "test_vit"), ("DETAIL_TRUNK_FILE", "test_resnet")):
        sources[name] = timm.create_model(name)
        save_file(sources[name].state_dict(), tmp_path / f"{name}.safetensors")
        opts += [f"MODEL.BACKBONE.{key}", tmp_path / f"{name}.safetensors"]
    model = build_model(build_tiny_config(*HYBRID, *opts, name=RECIPE))
    DetectionCheckpointer(model).load("afa://imagenet")
    assert torch.equal(model.backbone.trunk.pos_embed, sources["test_vit"].pos_embed)
    assert torch.equal(
        model.backbone.detail.trunk.conv1[0].weight, sources["test_resnet"].conv1[0].weight
    )
    (tmp_path / "test_resnet.safetensors").unlink()
    with pytest.raises(UserError, match="DETAIL_TRUNK_FILE"):
        model.backbone.detail.load_imagenet_weights()


@pytest.mark.slow
def test_exported_transformer_preserves_windows_and_input_resizing(tmp_path):
    opts = [*HYBRID, "MODEL.BACKBONE.WINDOW", 64, "MODEL.NECK.MULTIPLE_FUSION", "none"]
    opts += ["MODEL.NECK.NODE", "Linear", "INPUT.MIN_SIZE_TEST", 96, "INPUT.MAX_SIZE_TEST", 200]
    model = build_tiny_model(*opts, name=RECIPE)
    model.sem_seg_head.classifier.bias.data.zero_()  # the bias would dominate the error norm
    predictor = afa_d2.Predictor(build_tiny_config(*opts, name=RECIPE), model, CAMVID)
    path = afa_d2.export(predictor, tmp_path / "model.onnx")
    session = InferenceSession(path)
    loaded = afa_d2.load(path, ["MODEL.PRECISION", "float32"])
    for size in ((96, 128), (640, 480), (40, 400)):
        image = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
        pixels = torch.tensor(predictor.preprocess_images(image[None])).permute(0, 3, 1, 2)
        with torch.no_grad():
            network_output = predictor.network(pixels, size)[0]
        for actual, expected in (
            (session.run(None, {"image": image})[0], network_output),
            (
                loaded.predict_upsampled_logits(image[None])[0],
                predictor.predict_upsampled_logits(image[None])[0],
            ),
        ):
            assert np.linalg.norm(actual - expected.numpy()) < 2e-3 * expected.norm()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="PyTorch has Muon from 2.9 on")
def test_muon_matches_pytorch_muon_and_adamw():
    torch.manual_seed(0)
    spectrum = torch.linalg.svdvals(orthogonalize(torch.randn(90, 20) * torch.logspace(0, -1, 20)))
    assert 0.6 < spectrum.min() < spectrum.max() < 1.25
    actual = [torch.zeros(16, 8, 3, 3, requires_grad=True), torch.zeros(5, requires_grad=True)]
    expected = [torch.zeros(16, 72, requires_grad=True), torch.zeros(5, requires_grad=True)]
    optimizers = [
        Muon([{"params": actual[:1], "orthogonal": True}, {"params": actual[1:]}], 0.1),
        torch.optim.Muon(expected[:1], 0.2, 0.005, 0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(expected[1:], 0.1),
    ]
    for _ in range(3):
        for parameter, reference in zip(actual, expected, strict=True):
            reference.grad = torch.randn_like(reference)
            parameter.grad = reference.grad.view_as(parameter).clone()
        for optimizer in optimizers:
            optimizer.step()
    # PyTorch orthogonalizes in bfloat16.
    assert (actual[0].flatten(1) - expected[0]).norm() < 0.03 * expected[0].norm()
    assert torch.equal(actual[1], expected[1])


def test_muon_parameters_exclude_squeeze_and_excitation():
    trunk = timm.create_model("mobilenetv3_small_050")
    block = trunk.blocks[2][1]
    selected = select_muon_parameters(trunk)
    assert block.conv_pw.weight in selected
    assert block.se.conv_expand.weight not in selected


def test_muon_skips_step_on_gradient_overflow():
    weight = torch.ones(8, 8, 1, 1, requires_grad=True)
    optimizer = Muon([{"params": [weight], "orthogonal": True}], fused=True)
    scaler = torch.amp.GradScaler("cpu")
    for factor, expect_step in ((float("inf"), False), (1.0, True)):
        optimizer.zero_grad()
        scaler.scale((weight * factor).sum()).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        assert weight.isfinite().all()
        assert bool((weight != 1).any()) == expect_step


@pytest.mark.parametrize(
    "detail_trunk, expected", [("test_resnet", False), ("mobilenetv3_small_050", True)]
)
def test_ddp_finds_unused_parameters_only_if_trunk_has_them(
    tmp_path, monkeypatch, detail_trunk, expected
):
    cfg = build_tiny_config(*HYBRID, "MODEL.BACKBONE.DETAIL_TRUNK", detail_trunk)
    model = build_model(cfg)
    assert model.backbone.has_unused_parameters() == expected
    monkeypatch.setattr(train_step, "get_world_size", lambda: 2)  # runs real DDP on one rank
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        step = train_step.TrainStep(cfg, model, build_optimizer(cfg, model))
        for _ in range(2):  # DDP raises in the second step
            step.step([make_random_batch(2, 64, 64)])
    finally:
        torch.distributed.destroy_process_group()
    assert step.parallel.find_unused_parameters == expected


def test_narrow_strided_pointwise_convolutions_are_subsampled_with_the_same_output():
    """Their weight gradient corrupts the heap on AVX2."""
    backbone = TimmBackbone("fastvit_t8").eval()
    reference = timm.create_model("fastvit_t8", features_only=True).eval()
    pairs = zip(reference.state_dict().values(), backbone.trunk.state_dict().values(), strict=True)
    for source, target in pairs:
        target.copy_(source)
    convolutions = [x for x in backbone.modules() if isinstance(x, torch.nn.Conv2d)]
    narrow = [x for x in convolutions if x.in_channels == 3 and x.kernel_size == (1, 1)]
    assert [conv.stride for conv in narrow] == [(1, 1)]
    images = torch.randn(2, 3, 64, 96).contiguous(memory_format=torch.channels_last)
    outputs = list(backbone.to(memory_format=torch.channels_last)(images).values())
    torch.testing.assert_close(outputs, reference(images), rtol=1e-3, atol=1e-3)
    outputs[-1].sum().backward()


def test_error_inside_custom_head_propagates(monkeypatch):
    class BrokenHead(Head):
        def __init__(self, cfg, input_shape):
            super().__init__()
            self.width = input_shape.chanels

    monkeypatch.setitem(SEM_SEG_HEADS_REGISTRY._obj_map, "BrokenHead", BrokenHead)
    with pytest.raises(AttributeError, match="chanels"):
        build_model(build_tiny_config("MODEL.SEM_SEG_HEAD.NAME", "BrokenHead"))
