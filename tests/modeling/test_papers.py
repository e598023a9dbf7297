"""The models of both papers, against their published sizes and their mathematics."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from detectron2.modeling import build_model
from hypothesis import given
from hypothesis import strategies as st

from afa_d2 import UserError, get_config
from afa_d2.checkpoint.format import read_checkpoint
from afa_d2.checkpoint.loading import initialize_weights
from afa_d2.data.datasets.camvid import CAMVID
from afa_d2.data.label_space import build_unnamed_label_space
from afa_d2.inference import attention_maps as attention
from afa_d2.inference.predictor import Predictor
from afa_d2.layers import ConvNormAct, HierarchicalFusion, fusion_variants, render_weight, resize
from afa_d2.layers.grid_pooling import pool_to_grids
from afa_d2.layers.unary_pairwise import UnaryPairwiseAttention
from afa_d2.modeling import NODE_REGISTRY
from afa_d2.tools.benchmark import count_multiply_accumulates

from ..helpers import (
    build_tiny_config,
    build_tiny_model,
    make_random_batch,
    make_random_image,
    save_model,
)

BPNET = "camvid/bpnet_s3_w32.yaml"
NARROW_OPTS = ["MODEL.BACKBONE.WIDTH", 8]
SCORE_LISTS = st.lists(st.floats(0.01, 5) | st.floats(-5, -0.01), min_size=1, max_size=6)


def count_parameters(name, *opts):
    return sum(x.numel() for x in build_model(get_config(name, opts)).parameters())


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, millions, giga_macs",
    [
        ("fcn_r50", 49.5, 1581.8),
        ("afa_fcn_r50", 51.9, 1659.2),
        ("unet", 29.1, 1622.8),
        ("afa_unet", 29.4, 2146.7),
        ("hrnet_w48", 65.9, 748.7),
        ("afa_hrnet_w48", 65.4, 701.4),
    ],
)
def test_table_3_models_match_published_parameter_counts_and_macs(name, millions, giga_macs):
    name = f"cityscapes/{name}.yaml"
    assert count_parameters(name) / 1e6 == pytest.approx(millions, abs=0.1)
    mac_count = count_multiply_accumulates(get_config(name), (1024, 2048))
    assert mac_count / 1e9 == pytest.approx(giga_macs, rel=0.01)


@pytest.mark.parametrize(
    "name, opts, expected",
    [
        # The authors' counts for DLA, minus their unused projections and frozen upsamplers.
        ("table7/linear.yaml", [], 17_582_163 - 41_728 - 304),
        ("table7/mff.yaml", [], 17_659_131 - 41_728 - 26_144),
        ("table7/ssr.yaml", [], 17_591_259 + 18_592),
        ("table7/hma.yaml", ["MODEL.SCALE_FUSION.WIDTH", 256], 17_591_259 + 664_832),
        ("cityscapes/bpnet_s3_w32.yaml", [], 5_134_812),
        ("cityscapes/bpnet_s4.yaml", [], 39_437_255),
    ],
)
def test_other_models_match_authors_parameter_counts(name, opts, expected):
    assert count_parameters(name, *opts) == expected


def compute_scale_weights(density):
    return render_weight(density, F.pad(density[:-1].cumsum(0), (1, 0)))


@given(SCORE_LISTS)
def test_the_jacobian_of_ssr_is_equation_7(values):
    y = torch.tensor(values, dtype=torch.float64)
    slope = y.sign()
    alpha = compute_scale_weights(y.abs())
    diagonal = torch.diag(slope * torch.exp(-y.abs().cumsum(0)))
    expected = diagonal - torch.outer(alpha, slope).tril(-1)
    actual = torch.autograd.functional.jacobian(lambda y: compute_scale_weights(y.abs()), y)
    torch.testing.assert_close(actual, expected)


def apply_hma(predictions, attentions):
    """Tao et al.'s recursion, from the largest scale down."""
    fused = predictions[-1]
    for prediction, weight in zip(predictions[-2::-1], attentions[::-1], strict=True):
        fused = weight * prediction + (1 - weight) * fused
    return fused


@given(SCORE_LISTS)
def test_softplus_rendering_with_opaque_last_scale_equals_hma(values):
    y = torch.tensor(values, dtype=torch.float64)
    actual = compute_scale_weights(F.pad(F.softplus(y), (0, 1), value=torch.inf))
    one_hot_predictions = list(torch.eye(len(y) + 1).double())
    torch.testing.assert_close(actual, apply_hma(one_hot_predictions, list(y.sigmoid())))


@torch.no_grad()
def test_hma_model_matches_reference_recursion():
    scales = [0.5, 1.0, 2.0]
    model = build_tiny_model("TEST.SCALES", scales, name="table7/hma.yaml")
    inputs = make_random_batch(1, 128, 128)[0] | {"height": 16, "width": 16}
    predictions = []
    attentions = []
    for scale in scales:
        image = resize(model.normalise(inputs["image"])[None], [int(128 * scale)] * 2)
        features = model.neck(model.backbone(image))[0]
        logits = model.sem_seg_head.postprocess_logits(model.sem_seg_head(features).logits)
        predictions.append(resize(logits, (16, 16)))
        attentions.append(resize(model.scale_fusion.score(features), (16, 16)).sigmoid())
    assert attentions[0].std() > 0
    expected = apply_hma(predictions, attentions[:-1])[0]
    torch.testing.assert_close(model([inputs])[0]["sem_seg"], expected, rtol=1e-4, atol=1e-4)


def test_hierarchical_fusion_is_equation_5():
    fusion = HierarchicalFusion(16)
    maps = torch.randn(6, 16, 5, 6).chunk(3)
    a = [fusion.attention.spatial(x) * fusion.attention.channel(x) for x in maps]
    expected = a[0] * maps[0] * (1 - a[1]) * (1 - a[2]) + a[1] * maps[1] * (1 - a[2])
    torch.testing.assert_close(fusion(maps), expected + a[2] * maps[2])


def compute_equation_3(spatial, channel, shallow, deep):
    return spatial * (1 - channel) * shallow + (1 - spatial) * channel * deep


def compute_linear_fusion(node, shallow, deep):
    return ConvNormAct.forward(node.merge, torch.cat([shallow, deep], 1))


def compute_channel_fusion(node, shallow, deep):
    return (1 - node.channel(deep)) * shallow + node.channel(deep) * deep


def compute_swapped_fusion(node, shallow, deep):
    spatial = node.swapped.spatial(deep)
    channel = node.swapped.channel(shallow)
    return compute_equation_3(spatial, channel, shallow, deep)


def compute_joint_fusion(node, shallow, deep):
    concatenated = torch.cat([shallow, deep], 1)
    return compute_equation_3(node.spatial(concatenated), node.channel(concatenated), shallow, deep)


def compute_add_multiply_add(node, shallow, deep):
    return shallow + deep + node.product(shallow * deep)


REFERENCE_NODES = {
    "LinearFusion": compute_linear_fusion,
    "ChannelFusion": compute_channel_fusion,
    "SwappedFusion": compute_swapped_fusion,
    "JointFusion": compute_joint_fusion,
    "AddMultiplyAdd": compute_add_multiply_add,
}


@pytest.mark.parametrize("name", REFERENCE_NODES)
def test_fusion_node_matches_its_formula(name):
    node = getattr(fusion_variants, name)(16).double()
    shallow, deep = torch.randn(4, 16, 5, 6).double().chunk(2)
    torch.testing.assert_close(node(shallow, deep), REFERENCE_NODES[name](node, shallow, deep))


@given(st.integers(1, 20), st.integers(1, 20))
def test_pool_to_grids_matches_adaptive_avg_pool(height, width):
    x = torch.randn(2, 3, height, width)
    grid_sizes = (1, 2, 3, 6, 8)
    expected = [F.adaptive_avg_pool2d(x, size) for size in grid_sizes]
    torch.testing.assert_close(pool_to_grids(x, grid_sizes), expected)


def test_unary_and_pairwise_attention_run_in_parallel():
    layer = UnaryPairwiseAttention(16).eval()
    z = torch.randn(2, 16, 9, 11)
    block = layer.non_local

    def pool_to_cells(x):
        return torch.cat([F.adaptive_avg_pool2d(x, n).flatten(2) for n in (1, 3, 6, 8)], 2)

    query = block.query_and_key(z)
    weights = (query.flatten(2).mT @ pool_to_cells(query) / 4**0.5).softmax(2)
    context = (pool_to_cells(block.value(z)) @ weights.mT).unflatten(2, (9, 11))
    pairwise = block.merge(block.widen(context), z)
    torch.testing.assert_close(layer(z), pairwise + z + z * layer.gate(z).sigmoid())


@pytest.mark.parametrize("node", dict(NODE_REGISTRY))
@pytest.mark.parametrize("name", ["camvid/afa_dla34.yaml", BPNET])
def test_any_node_trains_in_either_network_with_or_without_checkpointing(name, node):
    gradients = []
    for enabled in (False, True):
        opts = [*NARROW_OPTS, "MODEL.NECK.NODE", node, "MODEL.ACTIVATION_CHECKPOINTING", enabled]
        torch.manual_seed(0)
        model = build_model(build_tiny_config(*opts, name=name))
        sum(model(make_random_batch(2, 40, 64)).values()).backward()
        gradients.append(torch.cat([x.grad.flatten() for x in model.parameters()]))
    assert (gradients[0] - gradients[1]).norm() < 1e-4 * gradients[0].norm()


def test_bpnet_auxiliary_loss_weights_match_authors():
    model = build_tiny_model(*NARROW_OPTS, name=BPNET).train()
    for head in [model.sem_seg_head, *model.stage_heads]:
        torch.nn.init.zeros_(head.classifier.weight)  # so that all heads give the same logits
    losses = model(make_random_batch(2, 64, 64))
    main = losses.pop("loss_ohem_dice")
    assert [(x / main).item() for x in losses.values()] == pytest.approx([0.4, 0.4, 0.7])


def test_bpnet_draws_attention_maps_and_has_softmax_confidence(monkeypatch):
    predictor = Predictor(
        build_tiny_config(name=BPNET), build_tiny_model(*NARROW_OPTS, name=BPNET), CAMVID
    )
    image = make_random_image(np.random.default_rng(0), (70, 90))
    monkeypatch.setattr(attention, "draw_contact_sheet", dict)
    panels = attention.draw_attention_maps(predictor, image)
    names = [name.rpartition(".")[2] for name in panels]
    assert names == ["image", *["finest"] * 3, "unary", "pairwise", "both"]
    assert all(x.shape == (70, 90, 3) for x in panels.values())
    assert all(x.std() > 5 for x in panels.values())
    expected = predictor.predict_upsampled_logits(image[None])[0].softmax(0).amax(0)
    assert abs(predictor(image).confidence - expected.numpy()).max() < 1e-4


@pytest.mark.parametrize(
    "key, trained, requested",
    [
        ("MODEL.NECK.NODE", "AFA", "Swap"),
        ("MODEL.NECK.MULTIPLE_FUSION", "authors", "paper"),
        ("MODEL.SCALE_FUSION.NAME", "ScaleSpaceRendering", "HierarchicalAttention"),
    ],
)
def test_loading_weights_of_variant_with_same_shapes_raises(key, trained, requested):
    with pytest.raises(UserError, match="do not fit"):
        build_tiny_model(key, requested).load_state_dict(
            build_tiny_model(key, trained).state_dict()
        )


@pytest.mark.parametrize("name", [BPNET, "table7/linear.yaml", "table7/hma.yaml"])
@pytest.mark.parametrize("recipe", ["folder/afa_dla34.yaml", "folder/afa_r18.yaml"])
def test_any_family_fine_tunes_on_custom_dataset(name, recipe, shapes_dataset, tmp_path):
    cfg = build_tiny_config(*NARROW_OPTS, name=name)
    path = tmp_path / "model.pth"
    save_model(path, build_model(cfg), cfg, CAMVID)
    model = build_model(
        get_config(recipe, ["MODEL.WEIGHTS", path, "DATASETS.FOLDER", shapes_dataset])
    )
    initialize_weights(model, str(path), build_unnamed_label_space(4))
    key = "sem_seg_head.classifier.weight"
    assert len(model.state_dict()[key]) == 4 < len(read_checkpoint(path).weights[key])
    sum(model(make_random_batch(2, 64, 64, classes=4)).values()).backward()
    assert all(x.grad is not None for x in model.parameters())


@pytest.mark.parametrize(
    "opts, message",
    [
        (["MODEL.NECK.NODE", "afa"], "one of AFA, Linear"),
        (["MODEL.NECK.NAME", "FPN"], "one of AFANeck"),
        (["MODEL.NECK.MULTIPLE_FUSION", "eq5"], "one of authors, paper, none"),
        (["MODEL.LOSS.LEVEL_FACTORS", [1.0]], "needs 2 factors"),
        (["MODEL.LOSS.BCE", 0.0, "MODEL.LOSS.RMI", 0.0], "a weight above 0"),
        (
            ["MODEL.SCALE_FUSION.TRAIN_SCALES", [1.0]],
            r"needs at least two distinct scales .* got \[1.0\]",
        ),
        (["MODEL.BACKBONE.NAME", "build_hrnet_backbone"], "HRNets"),
    ],
)
def test_invalid_model_settings_raise_with_remedy(opts, message):
    with pytest.raises(UserError, match=message):
        build_model(build_tiny_config(*opts, name="table7/hma.yaml"))


def test_bpnet_output_is_finite_with_initial_running_statistics():
    model = build_model(get_config("cityscapes/bpnet_s4.yaml")).eval()
    model.mark_trained()
    with torch.no_grad():
        assert model(make_random_batch(1, 64, 64))[0]["sem_seg"].isfinite().all()
