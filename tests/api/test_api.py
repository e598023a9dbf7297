"""`afa_d2.load`, `Predictor`, `Result` and the unaccelerated network."""

import copy
import io
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch
from detectron2.engine import DefaultPredictor
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import afa_d2
from afa_d2.data.label_space import build_unnamed_label_space
from afa_d2.inference import predictor as predictor_module

from ..helpers import (
    ROOT,
    TINY,
    build_tiny_model,
    make_block_map,
    make_random_image,
    read_scores,
    read_validation_scores,
    run_cli,
    save_image,
)


@pytest.fixture
def predictor(converged_run_directory):
    return afa_d2.load(converged_run_directory / "model_final.pth", ["MODEL.DEVICE", "cpu"])


def test_path_pil_image_and_array_inputs_give_same_result(predictor, shapes_dataset):
    path = shapes_dataset / "val/images/000.png"
    rgb = np.asarray(Image.open(path))
    result, *other_results = predictor([path, str(path), Image.open(path).convert("RGBA"), rgb])
    logits = predictor.network(torch.tensor(rgb).permute(2, 0, 1)[None].float())[0].detach()
    for actual in (result, predictor(rgb), *other_results):
        np.testing.assert_array_equal(actual.labels, logits.argmax(0))
        np.testing.assert_allclose(actual.confidence, logits.softmax(0).amax(0), atol=1e-4)
    assert result.class_names == ["background", "disc", "box", "triangle"] == list(result.areas())
    assert result.areas()["disc"] == (result.labels == 1).sum() > 0
    color_mask = np.array(predictor.label_space.colors)[result.labels]
    expected = np.where(
        result.labels[..., None] == 0, rgb, (rgb + color_mask) / 2
    )  # the background
    np.testing.assert_allclose(result.overlay(), expected, atol=0.51)
    assert Image.open(io.BytesIO(result._repr_png_())).size == result.overlay(True).shape[1::-1]
    assert predictor([]) == [] and "disc" in repr(result)


@pytest.mark.parametrize(
    "image", [np.zeros((4, 4, 3)), np.zeros((3, 9, 9), "u1"), torch.zeros(3), [None]]
)
def test_invalid_image_input_raises(predictor, image):
    with pytest.raises(afa_d2.UserError, match="uint8 RGB array, not"):
        predictor(image)


@given(st.integers(0, 999), st.integers(1, 5))
def test_polygons_cover_exactly_their_class_pixels(seed, block_size):
    labels = make_block_map(np.random.default_rng(seed), 3, (13, 17), block_size).astype(np.uint8)
    result = afa_d2.Result(np.zeros((13, 17, 3), np.uint8), labels, build_unnamed_label_space(3))
    rasterized = np.full_like(labels, 9)
    for polygon in result.polygons():
        for y, x in np.ndindex(labels.shape):
            inside = [
                cv2.pointPolygonTest(ring, (x + 0.5, y + 0.5), False) > 0
                for ring in (polygon.exterior, *polygon.holes)
            ]
            if inside[0] and not any(inside[1:]):
                rasterized[y, x] = polygon.label
    np.testing.assert_array_equal(rasterized, labels)
    assert result.polygons(min_area=labels.size + 1) == []


@pytest.mark.slow
def test_python_api_and_cli_give_same_scores(shapes_dataset, build_train_arguments, tmp_path):
    predictor = afa_d2.train(
        shapes_dataset, tmp_path / "a", opts=TINY, config_file="folder/demo.yaml"
    )
    run_cli("train", *build_train_arguments(tmp_path / "b"))
    assert afa_d2.evaluate(
        predictor, shapes_dataset, output=tmp_path / "report"
    ) == read_validation_scores(tmp_path / "b")
    assert (tmp_path / "report/confusion.png").exists()


def test_small_images_are_batched_in_order(predictor):
    rng, batch_sizes = np.random.default_rng(0), []
    images = [
        make_random_image(rng, size) for size in [(64, 64)] * 5 + [(70, 64), (600, 600), (600, 600)]
    ]
    unbatched_labels = [predictor(image).labels for image in images]
    predictor.network.normalise.register_forward_hook(lambda _, __, x: batch_sizes.append(len(x)))
    for actual, expected in zip(predictor(images), unbatched_labels, strict=True):
        assert (actual.labels == expected).mean() > 0.999
    assert batch_sizes == [5, 1, 1, 1]


@pytest.mark.parametrize(
    "fit, image_size, expected_size",
    [("auto", 130, 160), ("auto", 332, 352), ("stretch", 130, 256)],
)
def test_input_fit_determines_backbone_input_size(
    trained_run_directory, fit, image_size, expected_size
):
    predictor, input_sizes = (
        afa_d2.load(trained_run_directory / "model_final.pth", ["INPUT.FIT", fit]),
        [],
    )
    predictor.network.backbone.register_forward_pre_hook(
        lambda _, x: input_sizes.append(x[0].shape[2:])
    )
    assert predictor(np.zeros((image_size, image_size), np.uint8)).labels.shape == (
        image_size,
        image_size,
    )
    assert input_sizes == [(expected_size, expected_size)]


@pytest.mark.slow
def test_validation_tiles_large_images(
    build_train_arguments, shapes_dataset, tmp_path, monkeypatch
):
    dataset_root = shutil.copytree(shapes_dataset, tmp_path / "data")
    for path in dataset_root.glob("val/*/000.png"):
        pixels = np.asarray(Image.open(path))
        save_image(path, np.tile(pixels, (10, 10, 1)[: pixels.ndim]))
    original_logits, tile_sizes = afa_d2.Predictor.predict_logits, []
    monkeypatch.setattr(predictor_module, "_CPU_BYTES", 1e8)
    monkeypatch.setattr(
        afa_d2.Predictor,
        "predict_logits",
        lambda *x: tile_sizes.append(x[1].shape[1]) or original_logits(*x),
    )
    run_cli("train", *build_train_arguments(tmp_path, "DATASETS.FOLDER", dataset_root))
    assert max(tile_sizes) == 256
    run_cli(
        "predict",
        "--weights",
        tmp_path / "model_final.pth",
        dataset_root / "val/images",
        "--output",
        tmp_path / "out",
    )
    run_cli(
        "score",
        "--dataset",
        dataset_root,
        "--predictions",
        tmp_path / "out",
        "--json",
        tmp_path / "s.json",
    )
    assert read_scores(tmp_path / "s.json") == read_validation_scores(tmp_path)


def test_default_predictor_reflects_weight_changes_and_calls_forward_hooks(trained_run_directory):
    predictor = DefaultPredictor(
        afa_d2.load(trained_run_directory / "model_final.pth", ["MODEL.DEVICE", "cpu"]).cfg
    )
    image, model = make_random_image(np.random.default_rng(0), (128, 128)), predictor.model
    pixels = torch.tensor(image[..., ::-1].copy()).permute(2, 0, 1)[None]
    before = predictor(image)["sem_seg"]
    conv, norm = model.backbone.trunk.conv1[:2]
    conv.weight.data.mul_(-1)
    norm.running_mean.data.add_(1)
    after = predictor(image)["sem_seg"]
    assert (after - before).abs().mean() > 0.1
    torch.testing.assert_close(after, model.network(pixels)[0], rtol=1e-3, atol=1e-3)

    for module in (conv, norm, model.sem_seg_head.context, model.neck.fuse.spatial.layers[0]):
        calls = []
        with module.register_forward_hook(lambda *call, calls=calls: calls.append(call)):
            predictor(image)
            accelerated_calls = calls.copy()
            calls.clear()
            model.network(pixels)
        assert [call[0] for call in accelerated_calls] == [module] * len(calls) != []
        torch.testing.assert_close(
            accelerated_calls[0][2].relu(), calls[0][2].relu(), rtol=1e-3, atol=1e-3
        )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["compile", "export", "trace", "copy"])
@pytest.mark.parametrize("config_name", ["camvid/afa_dla34.yaml", "cityscapes/afa_dla34.yaml"])
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_network_supports_compile_export_trace_and_deepcopy(method, config_name):
    network = build_tiny_model("TEST.SCALES", [0.5, 1.0], name=config_name).network
    example, images = torch.rand(2, 2, 3, 70, 90) * 255
    converted = {
        "compile": lambda: torch.compile(network, fullgraph=True, backend="eager"),
        "export": lambda: torch.export.export(network, (example,)).module(),
        "trace": lambda: torch.jit.trace(network, example),
        "copy": lambda: copy.deepcopy(network),
    }[method]()
    with torch.no_grad():
        torch.testing.assert_close(converted(images), network(images), rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_network_compiles_without_graph_breaks_in_training():
    network, images = (
        build_tiny_model("MODEL.SEM_SEG_HEAD.DROPOUT", 0).train().network,
        torch.rand(2, 3, 64, 64) * 255,
    )
    compiled = torch.compile(copy.deepcopy(network), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(images), network(images))


@pytest.mark.slow
def test_layers_and_losses_require_only_torch_and_import_has_no_side_effects():
    code = """if True:
        import os, sys, warnings, torch
        for name in ("detectron2", "timm", "cv2", "PIL", "scipy", "fvcore", "yaml"):
            sys.modules[name] = None
        before = dict(os.environ), list(warnings.filters)
        import afa_d2
        assert (dict(os.environ), warnings.filters) == before
        from afa_d2.layers import BinaryFusion
        from afa_d2.losses import softmax_loss
        assert dict(os.environ) == before[0]
        print(*BinaryFusion(8, norm=torch.nn.BatchNorm2d)(*torch.rand(2, 2, 8, 4, 4)).shape)
    """
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT) == b"2 8 4 4\n"


def test_version_option_prints_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        run_cli("--version")
    assert capsys.readouterr().out == f"afa-d2 {afa_d2.__version__}\n"


@pytest.mark.parametrize("run_fixture", ["converged_run_directory", "trained_run_directory"])
def test_bfloat16_logits_are_close_to_float32(request, shapes_dataset, run_fixture):
    weights = request.getfixturevalue(run_fixture) / "model_final.pth"
    images = np.stack([Image.open(path) for path in (shapes_dataset / "val/images").iterdir()])
    float32_logits, bfloat16_logits = (
        afa_d2.load(
            weights, ["MODEL.PRECISION", precision, "TEST.SCALES", [0.5, 1.0]]
        ).predict_upsampled_logits(images)
        for precision in ("float32", "bfloat16")
    )
    assert 1e-4 < (bfloat16_logits - float32_logits).norm() / float32_logits.norm() < 0.03
    assert (bfloat16_logits.argmax(1) == float32_logits.argmax(1)).float().mean() > 0.99
