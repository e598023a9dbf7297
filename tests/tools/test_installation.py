"""ONNX export, the benchmark command, and the installed wheel."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model

from afa_d2 import get_config
from afa_d2.checkpoint.format import read_checkpoint
from afa_d2.tools import benchmark
from afa_d2.tools.benchmark import count_multiply_accumulates

from ..helpers import ROOT, TINY, make_random_image, run_cli


@pytest.mark.slow
def test_exported_onnx_model_predicts_at_any_size(trained_run_directory, tmp_path):
    weights, opts = trained_run_directory / "model_final.pth", ["TEST.SCALES", "[0.6,1.0]"]
    run_cli("export", "--weights", weights, "--output", tmp_path / "model.onnx", *opts)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["class_names"])[1] == "disc"
    predictor = DefaultPredictor(read_checkpoint(weights).config([*opts, "MODEL.DEVICE", "cpu"]))
    for size in [(1, 1), (128, 128), (321, 481)]:
        image = make_random_image(np.random.default_rng(0), size)
        (actual,) = session.run(["sem_seg"], {"image": image})
        np.testing.assert_allclose(actual, predictor(image[..., ::-1])["sem_seg"], atol=1e-3)


@pytest.mark.parametrize("mode, band_count", [([], 3), (["--train"], 3), ([], 4), (["--train"], 4)])
def test_benchmark_reports_latency_parameters_macs_and_memory(
    tmp_path, monkeypatch, mode, band_count
):
    durations = iter([9.0, 1.0, 2.0, 5.0])

    def run_with_fixed_duration(call):
        call()
        return next(durations)

    monkeypatch.setattr(benchmark, "measure_seconds", run_with_fixed_duration)
    opts = [*TINY, "INPUT.RANGES", [[0, 1000]] * 4 if band_count == 4 else []]
    options = ["--size", 64, 96, "--json", tmp_path / "cost.json", *mode]
    run_cli("benchmark", "--config-file", "camvid/afa_dla34.yaml", *opts, *options)
    cost = json.loads((tmp_path / "cost.json").read_text())
    image_count = 2 if mode else 1
    assert (cost["first_call_s"], cost["latency_s"]) == (9, 2)
    assert cost["images_per_s"] == 3 * image_count / 8

    network = build_model(get_config("camvid/afa_dla34.yaml", opts)).network.eval()
    assert cost["parameters_M"] == sum(x.numel() for x in network.parameters()) / 1e6
    convolution_macs = []
    for conv in (x for x in network.modules() if isinstance(x, torch.nn.Conv2d)):
        conv.register_forward_hook(
            lambda conv, _, output: convolution_macs.append(output.numel() * conv.weight[0].numel())
        )
    network(torch.zeros(1, band_count, 64, 96))
    # The rest is the OCR head's matrix products and the learned upsampling.
    assert 1 <= cost["prediction_GMAC"] * 1e9 / sum(convolution_macs) < 1.05
    assert cost["peak_memory_GB"] * 1e9 == pytest.approx(read_peak_resident_bytes(), rel=0.1)


def read_peak_resident_bytes():
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.slow
def test_lite_model_has_at_most_one_eighth_of_the_macs():
    full_macs, lite_macs = (
        count_multiply_accumulates(get_config(name, ["TEST.SCALES", [0.5, 1.0]]), (1024, 2048))
        for name in ("cityscapes/afa_dla34.yaml", "cityscapes/afa_lite_dla34.yaml")
    )
    # The authors' count, minus what the algebraic simplification of the OCR context saves.
    assert full_macs == pytest.approx(1758e9, rel=0.02)
    assert lite_macs <= full_macs / 8


@pytest.mark.slow
def test_wheel_trains_and_predicts_outside_checkout(shapes_dataset, tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("afa_d2", "configs"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip, offline = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index"]
    subprocess.run(
        [*pip, "wheel", *offline, "--no-build-isolation", source], cwd=tmp_path, check=True
    )
    subprocess.run(
        [*pip, "install", *offline, "--target", site, *tmp_path.glob("*.whl")], check=True
    )
    shutil.rmtree(source)

    def run_python(*arguments):
        command, env = (
            [sys.executable, *map(str, arguments)],
            {**os.environ, "PYTHONPATH": str(site)},
        )
        return subprocess.run(
            command, cwd=tmp_path, env=env, check=True, capture_output=True, text=True
        )

    command = site / "bin/afa-d2"
    assert " torch" not in run_python("-X", "importtime", command, "--help").stderr
    train_arguments = [
        "train",
        "--config-file",
        "folder/afa_dla34.yaml",
        *TINY,
        "DATASETS.FOLDER",
        shapes_dataset,
    ]
    assert (
        str(site / "afa_d2/configs")
        in run_python("-v", command, *train_arguments, "OUTPUT_DIR", "run").stderr
    )
    run_python(
        command,
        "predict",
        "--weights",
        "run/model_final.pth",
        shapes_dataset / "val/images",
        "--output",
        "out",
    )
    assert len(list(tmp_path.glob("out/*.png"))) == 3
