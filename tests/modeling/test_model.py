import copy

import pytest
import torch
from detectron2.modeling import BACKBONE_REGISTRY, build_backbone, build_model
from torch.utils.flop_counter import FlopCounterMode

from afa_d2 import UserError, get_config
from afa_d2.checkpoint.convert import convert_checkpoint
from afa_d2.modeling import precision
from afa_d2.modeling.acceleration import chunking
from benchmarks.baseline import Baseline

from ..helpers import build_tiny_config, build_tiny_model, make_random_batch


@pytest.fixture(scope="module")
def model():
    return build_tiny_model("TEST.SCALES", [0.5, 1.0])


@torch.no_grad()
def predict(model, height=70, width=90, **inputs):
    return model([{**make_random_batch(1, height, width)[0], **inputs}])[0]["sem_seg"]


@pytest.mark.parametrize("size", [(1, 1), (481, 321), (2, 300)])
def test_any_size_predicts_and_trains(model, size):
    output = predict(model, *size)
    assert output.shape == (11, *size)
    assert output.dtype == torch.float32
    assert output.isfinite().all()
    losses = copy.deepcopy(model).train()(make_random_batch(1, *size))
    assert sum(losses.values()).isfinite()


def test_output_has_the_requested_size(model):
    with torch.no_grad():
        inputs = {**make_random_batch(1, 40, 40)[0], "height": 33, "width": 77}
        assert model([inputs])[0]["sem_seg"].shape == (11, 33, 77)


def test_scales_may_be_any_positive_numbers_in_any_order():
    ascending = build_tiny_model("TEST.SCALES", [0.01, 0.7, 1])
    shuffled = build_tiny_model("TEST.SCALES", [1.0, 0.01, 0.7])
    assert torch.equal(predict(ascending), predict(shuffled))


@pytest.mark.parametrize("scales", [[], [0.0], [1.0, -2.0]])
def test_empty_or_non_positive_scales_raise(scales):
    with pytest.raises(UserError, match="positive"):
        build_model(build_tiny_config("TEST.SCALES", scales))


@pytest.mark.parametrize("trunk", ["test_efficientnet", "test_convnext", "test_nfnet"])
def test_conv_bn_fusion_preserves_output_of_other_encoders(trunk):
    model = build_tiny_model("MODEL.BACKBONE.TRUNK", trunk)
    unfused_output = model(make_random_batch(1, 70, 90))[0]["sem_seg"]
    assert unfused_output.requires_grad
    torch.testing.assert_close(predict(model), unfused_output, rtol=1e-3, atol=1e-4)


def test_backbone_output_shape_matches_its_features():
    assert "build_dla_backbone" in BACKBONE_REGISTRY
    backbone = build_backbone(get_config("cityscapes/afa_dla34.yaml"))
    features = backbone(torch.zeros(2, 3, 64, 64))
    declared_shapes = {k: (s.channels, 64 // s.stride) for k, s in backbone.output_shape().items()}
    assert {name: x.shape[1:3] for name, x in features.items()} == declared_shapes
    assert declared_shapes["level1"] == (32, 32)
    assert declared_shapes["level5"] == (512, 2)


def test_row_chunking_preserves_output(monkeypatch):
    opts = ["TEST.SCALES", [0.5, 1.0, 1.5, 1.75, 2.0], "MODEL.SEM_SEG_HEAD.COMMON_STRIDE", 4]
    model = build_tiny_model(*opts)
    expected = predict(model)
    monkeypatch.setattr(chunking, "_CPU_ELEMENTS", 1)
    monkeypatch.setattr(chunking, "_ROWS_PER_HALO", 3)
    torch.testing.assert_close(predict(model), expected, rtol=1e-4, atol=1e-5)


def test_inference_uses_current_weights_without_modifying_them():
    model = build_tiny_model("MODEL.PRECISION", "bfloat16")
    state = copy.deepcopy(model.state_dict())
    before = predict(model)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    with torch.no_grad():
        model.sem_seg_head.classifier.bias += 4
    torch.testing.assert_close(predict(model), before + 4, rtol=0, atol=0.1)


@pytest.mark.parametrize(
    "name", ["camvid/afa_dla34", "camvid/afa_r18", "camvid/bpnet_s3_w32", "table7/hma"]
)
def test_an_all_ignored_batch_gives_zero_loss_and_gradient(name):
    model = build_tiny_model("MODEL.BACKBONE.WIDTH", 8, name=f"{name}.yaml").train()
    batch = make_random_batch(2, 64, 64)
    for inputs in batch:
        inputs["sem_seg"].fill_(255)
    losses = model(batch)
    sum(losses.values()).backward()
    assert {loss.item() for loss in losses.values()} == {0.0}
    assert not any(x.grad.any() for x in model.parameters())


def test_checkpointing_changes_neither_gradient_nor_running_statistics():
    results = []
    for enabled in (False, True):
        model = build_tiny_model("MODEL.ACTIVATION_CHECKPOINTING", enabled).train()
        sum(model(make_random_batch(2, 64, 64)).values()).backward()
        results.append((model.state_dict(), [x.grad for x in model.parameters()]))
    expected, actual = results
    torch.testing.assert_close(expected, actual)


@pytest.mark.parametrize("has_bfloat16, expected", [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_precision_depends_on_cpu_bfloat16_support(monkeypatch, has_bfloat16, expected):
    monkeypatch.setattr(precision, "_has_cpu_bfloat16", lambda: has_bfloat16)
    assert precision.select_compute_dtype("auto", torch.device("cpu")) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "trunk, parameter_count, giga_macs",
    [
        ("dla34", 19_730_470, (1035, 1758, 7493)),
        ("dla102x", 37_434_878, (1337, 2135, 10680)),
        ("dla169", 64_651_774, (1577, 2435, 13218)),
    ],
)
def test_baseline_matches_authors_parameter_count_and_macs(trunk, parameter_count, giga_macs):
    with torch.device("meta"):
        baseline = Baseline(trunk).eval()
    assert sum(x.numel() for x in baseline.parameters()) == parameter_count
    for scales, expected in zip([[1], [0.5, 1], [0.5, 1, 1.5, 1.75, 2]], giga_macs, strict=True):
        with FlopCounterMode(display=False) as counter:
            baseline.render(torch.empty(1, 3, 1024, 2048, device="meta"), scales)
        assert counter.get_total_flops() / 2e9 == pytest.approx(expected, rel=2e-3)


@pytest.mark.slow
def test_converted_model_matches_baseline_output(tmp_path):
    torch.manual_seed(0)
    baseline = Baseline("dla34")
    image = torch.randint(256, (100, 150, 3), dtype=torch.uint8)
    with torch.no_grad():
        for _ in range(20):  # until the running statistics converge
            baseline.render(torch.rand(3, 3, 64, 64) * 255, [1.0])
    state = {f"net.{key}": x for key, x in baseline.state_dict().items()}
    torch.save({"state_dict": state}, tmp_path / "authors.ckpt")
    opts = ["MODEL.PRECISION", "float32", "TEST.SCALES", [0.5, 1.5], "TEST.FLIP", True]
    cfg = get_config("cityscapes/afa_dla34.yaml", [*opts, "MODEL.DEVICE", "cpu"])
    convert_checkpoint(tmp_path / "authors.ckpt", tmp_path / "converted.pth", cfg)
    model = build_model(cfg).eval()
    model.load_state_dict(torch.load(tmp_path / "converted.pth")["model"])
    expected = baseline.eval().predict(image.numpy(), [0.5, 1.5], flip=True)
    actual = predict(model, image=image.permute(2, 0, 1))
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_normalised_rendering_starts_as_an_average_and_always_sums_to_one():
    model = build_tiny_model("MODEL.SCALE_FUSION.NAME", "NormalisedRendering")
    inputs = model.network.preprocess_images(255 * torch.rand(1, 3, 64, 64), [0.5])

    @torch.no_grad()
    def compute_scale_weights():
        outputs = model.network.forward_scales(inputs, [0.5, 1.0, 2.0], (64, 64))
        return torch.stack([output.weight for output in outputs])

    initial = compute_scale_weights()
    torch.testing.assert_close(initial, torch.full_like(initial, 1 / 3), rtol=0.06, atol=0)
    for weight, coarsest_weight in ((-1e6, 1), (1e6, 1 / 3)):  # maximal and minimal density
        torch.nn.init.constant_(model.scale_fusion.thinness.layers[-1].weight, weight)
        assert compute_scale_weights()[0].median() == pytest.approx(coarsest_weight, abs=1e-3)
        torch.testing.assert_close(compute_scale_weights().sum(0), torch.ones(1, 1, 64, 64))
