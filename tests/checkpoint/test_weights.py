"""Weight loading: missing or mismatched weights, safe unpickling, and downloads."""

import argparse
import os
import pickle
import subprocess
import sys
import threading
from collections import defaultdict
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import timm
import torch
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model
from safetensors.torch import save_file

from afa_d2 import UserError, get_config
from afa_d2.checkpoint import model_zoo
from afa_d2.checkpoint.format import read_checkpoint
from afa_d2.checkpoint.lightning import read_lightning_weights
from afa_d2.checkpoint.loading import initialize_weights
from afa_d2.data.datasets.camvid import CAMVID
from benchmarks.baseline import Baseline

from ..helpers import ROOT, build_tiny_config, build_tiny_model, run_cli

IMAGE = np.zeros((20, 30, 3), np.uint8)


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class AttributeDict(dict):
    pass


@pytest.fixture(scope="module")
def lightning_checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("authors") / "model.ckpt"
    state = {f"net.{key}": x for key, x in Baseline("dla34").state_dict().items()}
    torch.save({"state_dict": state, "hyper_parameters": argparse.Namespace(lr=0.01)}, path)
    return path


@pytest.mark.parametrize(
    "weights, message", [("", "random weights"), ("afa://imagenet", "cannot predict")]
)
def test_default_predictor_rejects_missing_weights(weights, message):
    with pytest.raises(UserError, match=message):
        DefaultPredictor(build_tiny_config("MODEL.WEIGHTS", weights))(IMAGE)


@pytest.mark.parametrize(
    "saved_opts, dropped_key, message",
    [
        ([], "neck.fuse.channel.expand.weight", "neck.fuse.channel.expand.weight"),
        (["MODEL.SEM_SEG_HEAD.NUM_CLASSES", 5], None, "another shape"),
        (["MODEL.NECK.CHANNEL_NORM", "batch"], None, "not in the model"),
        (["MODEL.ACTIVATION", "leaky_relu"], None, "MODEL.ACTIVATION leaky_relu"),
    ],
)
def test_default_predictor_rejects_mismatched_state_dict(
    tmp_path, saved_opts, dropped_key, message
):
    state = build_tiny_model(*saved_opts).state_dict()
    state.pop(dropped_key, None)
    torch.save({"model": state}, tmp_path / "model.pth")
    with pytest.raises(UserError, match=message):
        DefaultPredictor(build_tiny_config("MODEL.WEIGHTS", tmp_path / "model.pth"))


@pytest.mark.parametrize("weights", ["", "nowhere.pth", "afa://imagenet", "afa://no/such"])
def test_evaluation_rejects_missing_weights(build_train_arguments, tmp_path, weights):
    with pytest.raises(SystemExit, match=r"error: .*(weights|checkpoint)"):
        run_cli("train", "--eval-only", *build_train_arguments(tmp_path, "MODEL.WEIGHTS", weights))


def test_saved_config_and_checkpoint_predict_without_dataset(trained_run_directory, tmp_path):
    opts = [
        "MODEL.WEIGHTS",
        trained_run_directory / "model_final.pth",
        "DATASETS.FOLDER",
        tmp_path / "gone",
    ]
    predictor = DefaultPredictor(get_config(trained_run_directory / "config.yaml", opts))
    assert predictor(IMAGE)["sem_seg"].shape == (4, 20, 30)


def test_checkpoint_loads_with_weights_only_and_stores_classes(trained_run_directory):
    content = torch.load(trained_run_directory / "model_final.pth", weights_only=True)
    assert content["class_names"] == ["background", "disc", "box", "triangle"]
    assert content["class_colors"][1] == [230, 25, 75]
    assert "DEVICE" not in content["config"]


def test_loaders_do_not_execute_pickled_code(tmp_path):
    marker_path = tmp_path / "ran"
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(Payload(marker_path)))
    torch.save({"model": {}, "extra": Payload(marker_path)}, tmp_path / "model.pth")
    for name in ("model.pkl", "model.pth"):
        with pytest.raises((UserError, pickle.UnpicklingError)):
            DefaultPredictor(build_tiny_config("MODEL.WEIGHTS", tmp_path / name))
        with pytest.raises(UserError):
            read_checkpoint(tmp_path / name)
    assert not marker_path.exists()


@pytest.mark.parametrize("is_zip", [True, False])
def test_lightning_checkpoint_loads_without_executing_pickled_code(tmp_path, is_zip):
    content = {
        "hyper_parameters": AttributeDict(a=Payload(tmp_path / "ran"), b=argparse.Namespace(x=1)),
        "callbacks": {AttributeDict: {"best": np.float64(0.8), "all": np.arange(3), "s": {1}}},
        "optimizer_states": [defaultdict(list, momentum=[torch.ones(2)])],
        "state_dict": {"net.weight": torch.arange(3.0)},
    }
    torch.save(content, tmp_path / "a.ckpt", _use_new_zipfile_serialization=is_zip)
    assert read_lightning_weights(tmp_path / "a.ckpt")["net.weight"].tolist() == [0, 1, 2]
    assert not (tmp_path / "ran").exists()


def test_torchscript_archive_is_rejected(tmp_path):
    torch.jit.script(torch.nn.ReLU()).save(tmp_path / "a.ckpt")
    with pytest.raises(UserError, match="TorchScript"):
        read_lightning_weights(tmp_path / "a.ckpt")


def test_convert_rejects_mismatched_config(lightning_checkpoint, tmp_path):
    with pytest.raises(SystemExit, match="not the model of this config"):
        run_cli(
            "convert",
            lightning_checkpoint,
            tmp_path / "a.pth",
            "--config-file",
            "camvid/afa_dla34.yaml",
        )
    assert not (tmp_path / "a.pth").exists()


def test_unconverted_checkpoint_error_suggests_convert_command(lightning_checkpoint):
    with pytest.raises(UserError, match="afa-d2 convert"):
        read_checkpoint(lightning_checkpoint)


@pytest.fixture
def served_checkpoint_path(tmp_path, monkeypatch):
    """The path from which a local server serves ``afa://cityscapes/afa_dla34``."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setitem(model_zoo.PUBLISHED, "cityscapes/afa_dla34", "model.ckpt")
        path = tmp_path / "RoyYang0714/AFA/resolve/main/model.ckpt"
        path.parent.mkdir(parents=True)
        yield path
        server.shutdown()


@pytest.mark.slow
def test_published_weights_are_downloaded_converted_and_cached(
    served_checkpoint_path, lightning_checkpoint
):
    opts = ["MODEL.WEIGHTS", "afa://cityscapes/afa_dla34", "TEST.SCALES", [1.0]]
    cfg = get_config("cityscapes/afa_dla34.yaml", opts)
    with pytest.raises(UserError, match=r"(?s)404.*afa-d2 convert"):
        DefaultPredictor(cfg)
    served_checkpoint_path.write_bytes(lightning_checkpoint.read_bytes()[:100_000])
    with pytest.raises(UserError, match="download the file again"):
        DefaultPredictor(cfg)
    served_checkpoint_path.write_bytes(lightning_checkpoint.read_bytes())
    predictor = DefaultPredictor(cfg)
    expected = read_lightning_weights(lightning_checkpoint)["net.ocr.cls_head.weight"]
    assert torch.equal(predictor.model.sem_seg_head.classifier.weight.cpu(), expected)
    served_checkpoint_path.unlink()
    assert torch.equal(DefaultPredictor(cfg)(IMAGE)["sem_seg"], predictor(IMAGE)["sem_seg"])


@pytest.mark.parametrize("name", model_zoo.PUBLISHED)
def test_published_weights_have_config_with_batch_channel_norm(name):
    assert get_config(f"{name}.yaml").MODEL.NECK.CHANNEL_NORM == "batch"


def test_failed_imagenet_download_raises(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(UserError, match="TRUNK_FILE"):
        initialize_weights(build_model(build_tiny_config()), "afa://imagenet", CAMVID)


def test_imagenet_weights_load_from_trunk_file(tmp_path):
    state = timm.create_model("dla34").state_dict()
    state["level1.1.running_mean"] += 3
    save_file(state, tmp_path / "model.safetensors")
    opts = ["MODEL.BACKBONE.TRUNK_FILE", tmp_path / "model.safetensors"]
    model = build_model(get_config("camvid/afa_dla34.yaml", opts))
    initialize_weights(model, "afa://imagenet", CAMVID)
    for key, x in model.backbone.trunk.state_dict().items():
        assert torch.equal(x.cpu(), state[key])


def test_missing_detectron2_prints_error_message():
    code = (
        "import sys; sys.modules['detectron2'] = None;"
        "from afa_d2.cli import main; main(['predict', '--weights', 'w', 'x', '--output', 'o'])"
    )
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert result.stderr.startswith("error: afa_d2 needs Detectron2") and result.returncode == 1
