"""Exported models: their signatures, INT8 quantization, and inference without PyTorch."""

import json
import logging
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from detectron2.engine import DefaultPredictor

import afa_d2
from afa_d2 import UserError
from afa_d2.checkpoint.format import read_checkpoint
from afa_d2.data import read_image
from afa_d2.evaluation.calibration import CalibrationSet
from afa_d2.inference.export import quantization
from afa_d2.inference.export.antialiasing import MatmulAntialiasingMode
from afa_d2.inference.export.graph import ExportGraph, ExportOptions
from afa_d2.inference.export.onnx import OnnxExporter

from ..helpers import read_directory_contents, run_cli, write_geotiff, write_video

FLOAT32_OPTS = ["MODEL.PRECISION", "float32"]
# Simulates an environment with only the dependencies of the serve extra.
SERVING_SCRIPT = """
import sys
sys.modules.update(dict.fromkeys(["torch", "torchvision", "detectron2", "fvcore", "timm"]))
import afa_d2
from afa_d2.cli import main
model, data, video, raster = sys.argv[1:]
main(["predict", "--weights", model, data + "/val/images", video, raster, "--output", "out",
      "--confidence", "--also", "own"])
main(["score", "--weights", model, "--dataset", data, "--json", "scores.json", "--output", "all"])
print(afa_d2.load(model)(data + "/val/images/000.png").polygons()[0].class_name)
assert "openvino" in sys.modules and "openvino_telemetry" not in sys.modules
"""
# The garbage collector may destroy a model in any thread.
DESTRUCTION_SCRIPT = """
import signal, sys, threading
import afa_d2
models = [afa_d2.load(sys.argv[1], ["MODEL.RUNTIME", x]) for x in ("openvino", "onnxruntime")]
thread = threading.Thread(target=models.clear)
thread.start()
thread.join()
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
signal.raise_signal(signal.SIGTERM)
"""


@pytest.fixture(scope="module")
def weights(converged_run_directory):
    return converged_run_directory / "model_final.pth"


@pytest.fixture(scope="module")
def exported(weights, tmp_path_factory):
    """The default export of a model with TEST.FLIP enabled."""
    model = afa_d2.load(weights, ["TEST.FLIP", True])
    return afa_d2.export(model, tmp_path_factory.mktemp("exported") / "model.onnx")


@pytest.fixture(scope="module")
def large_image(shapes_dataset):
    return np.tile(read_image(shapes_dataset / "val/images/000.png"), (4, 4, 1))


@pytest.mark.parametrize("runtime", ["openvino", "onnxruntime"])
@pytest.mark.parametrize(
    "opts", [[], ["TEST.TILE_SIZE", 128], ["INPUT.MIN_SIZE_TEST", 96]], ids=str
)
def test_onnx_predictor_matches_checkpoint_without_flip(
    weights, exported, large_image, runtime, opts
):
    images = [large_image[:200, :250], large_image[:33, :64], large_image[64:97, :64]]
    model = afa_d2.load(exported, [*opts, *FLOAT32_OPTS, "MODEL.RUNTIME", runtime])
    assert model.class_names[1] == "disc" and model.model.runtime == runtime
    for actual, expected in zip(model(images), afa_d2.load(weights, opts)(images), strict=True):
        assert (actual.labels == expected.labels).mean() > 0.9995
        np.testing.assert_allclose(actual.confidence, expected.confidence, atol=1e-3)


@pytest.mark.slow
def test_cli_with_onnx_needs_neither_pytorch_nor_detectron2(
    weights, exported, shapes_dataset, large_image, tmp_path
):
    video = write_video(tmp_path / "clip.mp4", [large_image[:64, :96]] * 3)
    raster = write_geotiff(tmp_path / "map.tif", large_image)
    command = [sys.executable, "-c", SERVING_SCRIPT, exported, shapes_dataset, video, raster]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0 and "Traceback" not in process.stderr, process.stderr
    expected_paths = {"000.png", "own/000.png", "clip/000002.png", "overlays/clip.mp4", "map.tif"}
    assert expected_paths < set(read_directory_contents(tmp_path / "out"))
    miou = json.loads((tmp_path / "scores.json").read_text())["mIoU"]
    assert miou == pytest.approx(afa_d2.evaluate(weights, shapes_dataset)["mIoU"], abs=0.5)


@pytest.mark.slow
def test_batch_label_export_accepts_any_size(weights, large_image, tmp_path):
    path = tmp_path / "model.onnx"
    opts = ["INPUT.MIN_SIZE_TEST", 96, "TEST.FLIP", True]
    run_cli("export", "--weights", weights, "--output", path, "--batch", "--labels", *opts)
    session = onnxruntime.InferenceSession(path)
    model = afa_d2.load(weights, opts)
    for size in ((70, 90), (250, 200)):
        images = np.stack([np.roll(large_image, 20 * i, 1)[: size[0], : size[1]] for i in range(3)])
        feed = {"images": images.transpose(0, 3, 1, 2).astype(np.float32)}
        (actual,) = session.run(["labels"], feed)
        expected = np.stack([result.labels for result in model(list(images))])
        assert actual.dtype == np.uint8 and (actual == expected).mean() > 0.98
    assert (afa_d2.load(path, FLOAT32_OPTS)(images[0]).labels == expected[0]).mean() > 0.999


@pytest.mark.slow
def test_fixed_size_graph_is_static_and_its_predictor_accepts_other_sizes(
    weights, large_image, tmp_path
):
    path = afa_d2.export(weights, tmp_path / "model.onnx", size=(128, 160))
    session = onnxruntime.InferenceSession(path)
    assert session.get_outputs()[0].shape == [4, 128, 160]
    assert "Shape" not in {node.op_type for node in onnx.load(path).graph.node}
    fixed_size_model = afa_d2.load(path, FLOAT32_OPTS)
    for size, opts in (((128, 160), []), ((100, 130), []), ((224, 224), ["TEST.TILE_SIZE", 128])):
        image = large_image[: size[0], : size[1]]
        is_equal = fixed_size_model(image).labels == afa_d2.load(weights, opts)(image).labels
        assert is_equal.mean() > (0.97 if opts else 0.9995)


@pytest.mark.slow
def test_pt2_program_matches_the_network_and_is_rejected_by_load(weights, large_image, tmp_path):
    path = afa_d2.export(weights, tmp_path / "model.pt2", batch=True)
    images = torch.tensor(large_image[:70, :131]).permute(2, 0, 1).float().repeat(3, 1, 1, 1)
    with torch.no_grad():
        expected = afa_d2.load(weights).network(images)
    torch.testing.assert_close(
        torch.export.load(path).module()(images), expected, atol=1e-3, rtol=0
    )
    assert afa_d2.__path__[0].encode() not in path.read_bytes()
    with pytest.raises(UserError, match="could run code"):
        afa_d2.load(path)


@pytest.mark.parametrize("size", [(5, 9), (37, 37), (50, 20)])
def test_matmul_antialiasing_matches_pytorch(size):
    x = torch.randn(1, 3, 37, 37)
    options = {"size": size, "mode": "bicubic", "antialias": True}
    with MatmulAntialiasingMode():
        actual = F.interpolate(x, **options)
    torch.testing.assert_close(actual, F.interpolate(x, **options), atol=1e-4, rtol=0)


def test_unsupported_options_and_corrupt_exports_are_rejected(exported, shapes_dataset, tmp_path):
    for opts in (
        ["TEST.FLIP", True],
        ["TEST.SCALES", "[2.0]"],
        ["NO.KEY", 1],
        ["TEST.TILE_SIZE", -1],
    ):
        with pytest.raises(UserError, match="cannot take"):
            afa_d2.load(exported, opts)
    model = afa_d2.load(exported, ["TEST.FLIP", "False", "MODEL.DEVICE", "cpu"])
    with pytest.raises(UserError, match="checkpoint"):
        afa_d2.export(model, tmp_path / "again.onnx")
    with pytest.raises(SystemExit, match="no attention maps"):
        run_cli(
            "predict", "--weights", exported, shapes_dataset, "--output", tmp_path, "--attention"
        )
    without_metadata = onnx.load(exported)
    del without_metadata.metadata_props[:]
    for content in (
        exported.read_bytes()[:5000],
        b"",
        b"text",
        without_metadata.SerializeToString(),
    ):
        (tmp_path / "bad.ONNX").write_bytes(content)
        with pytest.raises(UserError, match=r"bad\.ONNX is damaged"):
            afa_d2.load(tmp_path / "bad.ONNX")


@pytest.mark.slow
@pytest.mark.parametrize(
    "run_fixture, subdirectory",
    [("converged_run_directory", ""), ("trained_run_directory", "train/images")],
)
def test_int8_export_agrees_with_float32(
    request, shapes_dataset, tmp_path, monkeypatch, run_fixture, subdirectory
):
    monkeypatch.setattr(quantization, "_measure_speedup", lambda *_: 2)
    monkeypatch.setattr(quantization, "MAX_MIOU_DROP", 100)  # so all convolutions are quantized
    weights = request.getfixturevalue(run_fixture) / "model_final.pth"
    path = tmp_path / "model.onnx"
    run_cli(
        "export", "--weights", weights, "--output", path, "--int8", shapes_dataset / subdirectory
    )
    tensors = onnx.load(path).graph.initializer
    assert any(tensor.data_type == onnx.TensorProto.INT8 for tensor in tensors)
    session = onnxruntime.InferenceSession(path)
    loaded = afa_d2.load(path)
    predictor = DefaultPredictor(read_checkpoint(weights).config(["MODEL.DEVICE", "cpu"]))
    for image in map(read_image, (shapes_dataset / "val/images").iterdir()):
        expected = predictor(image[..., ::-1])["sem_seg"]
        for actual in (
            session.run(None, {"image": image})[0],
            loaded.predict_upsampled_logits(image[None])[0],
        ):
            assert np.linalg.norm(actual - expected.numpy()) < 0.1 * expected.norm()
            assert (actual.argmax(0) == expected.argmax(0).numpy()).mean() > 0.95


@pytest.mark.slow
def test_int8_export_requires_speedup_and_accuracy(weights, large_image, monkeypatch, caplog):
    exporter = OnnxExporter(ExportGraph(afa_d2.load(weights), ExportOptions(size=(64, 64))))

    def count_int8_convolutions(speedup, mious):
        """``mious`` holds the float32 model's mIoU, and then each candidate's."""
        monkeypatch.setattr(quantization, "_measure_speedup", lambda *_: speedup)
        remaining_mious = iter(mious)
        content = quantization.select_quantized_model(
            exporter, [large_image[:64, :64]], lambda _: next(remaining_mious)
        )
        tensors = onnx.load_from_string(content).graph.initializer
        return sum(x.data_type == onnx.TensorProto.INT8 and len(x.dims) == 4 for x in tensors)

    with caplog.at_level(logging.WARNING):
        first_candidate_count = count_int8_convolutions(speedup=2, mious=[70, 69.6])
        second_candidate_count = count_int8_convolutions(speedup=2, mious=[70, 69.4, 69.6])
        assert first_candidate_count > second_candidate_count > 0
        assert "stays float32" not in caplog.text
        assert count_int8_convolutions(speedup=1, mious=[70, 70, 70, 70]) == 0
        assert "stays float32" in caplog.text


@pytest.mark.parametrize("subdirectory", ["", "train/images"])
def test_held_out_images_are_disjoint_from_calibration_and_detect_degradation(
    weights, shapes_dataset, subdirectory
):
    model = afa_d2.load(weights)
    calibration_set = CalibrationSet(shapes_dataset / subdirectory, model)
    held_out_images = {image.tobytes() for image, _ in calibration_set.validation_samples}
    assert len(held_out_images) == 3
    assert held_out_images.isdisjoint(
        image.tobytes() for image in calibration_set.calibration_images
    )
    miou = calibration_set.compute_miou(model)
    if not subdirectory:
        assert miou == pytest.approx(afa_d2.evaluate(model, shapes_dataset)["mIoU"])
    model.model.sem_seg_head.classifier.bias.data[1] += 5
    assert calibration_set.compute_miou(model) < miou - 1


def test_corrupt_mask_in_calibration_dataset_raises_user_error(weights, shapes_dataset, tmp_path):
    data = shutil.copytree(shapes_dataset, tmp_path / "data")
    (data / "val/masks/001.png").write_bytes(b"truncated")
    with pytest.raises(UserError, match=r"001\.png"):
        CalibrationSet(data, afa_d2.load(weights))


def test_runtimes_write_no_telemetry_files_and_keep_signal_handling(exported, tmp_path):
    environment = dict(os.environ, HOME=str(tmp_path), XDG_CACHE_HOME=str(tmp_path))
    environment.pop("ORT_DISABLE_TELEMETRY", None)
    process = subprocess.run([sys.executable, "-c", DESTRUCTION_SCRIPT, exported], env=environment)
    assert process.returncode == 7
    assert not any(path.is_file() for path in tmp_path.rglob("*"))
