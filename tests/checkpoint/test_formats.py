"""Checkpoints of every released format version load and reproduce their stored outputs.

Never edit ``formats/``; add a version beside it. ``formats/v<n>_outputs.npz`` holds the result
of `compute_outputs` at the commit that released version n.
"""

import json
import zlib

import numpy as np
import pytest
import torch
from detectron2.engine import DefaultPredictor

from afa_d2 import get_config
from afa_d2.checkpoint.format import read_checkpoint
from afa_d2.config.defaults import FORMAT_VERSION

from ..helpers import ROOT

FORMATS_DIRECTORY = ROOT / "tests/formats"
FLOAT32 = ["MODEL.PRECISION", "float32", "MODEL.DEVICE", "cpu"]
CASES = {
    "as saved": ((45, 61), []),
    "just above 128": ((130, 70), ["TEST.SCALES", [1.0]]),
    "flipped": ((33, 140), ["TEST.SCALES", [0.6, 1.0, 1.5], "TEST.FLIP", True]),
}


def make_seeded_tensor(key, shape):
    rng = np.random.RandomState(zlib.crc32(key.encode()))  # stable across NumPy versions
    if not shape:
        return torch.tensor(0.0 if key == "negative_slope" else 1)
    if len(shape) > 1:
        return torch.tensor(rng.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape)).float()
    is_gain = key.endswith(("weight", "running_var"))
    return torch.tensor(rng.uniform(-0.2, 0.2, shape) + is_gain).float()


def write_sample_checkpoint(version, path):
    tensor_shapes = json.loads((FORMATS_DIRECTORY / f"v{version}/shapes.json").read_text())
    content = {
        "format_version": version,
        "model": {key: make_seeded_tensor(key, shape) for key, shape in tensor_shapes.items()},
        "config": (FORMATS_DIRECTORY / f"v{version}/config.yaml").read_text(),
        "class_names": list("abcdefghijk"),
        "class_colors": [[1, 2, 3]] * 11,
    }
    torch.save(content, path)
    return content


def compute_outputs(build_config):
    """Return each case's logits at stride 3, for the config ``build_config(opts)``."""
    logits_by_case = {}
    for name, (size, opts) in CASES.items():
        image = np.random.RandomState(0).randint(256, size=(*size, 3)).astype(np.uint8)
        logits = DefaultPredictor(build_config([*FLOAT32, *opts]))(image)["sem_seg"]
        logits_by_case[name] = logits[:, ::3, ::3].numpy()
    return logits_by_case


@pytest.mark.parametrize("source", ["checkpoint", "config.yaml"])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_version_loads_all_weights_and_reproduces_outputs(tmp_path, version, source):
    content = write_sample_checkpoint(version, path := tmp_path / "model.pth")
    checkpoint = read_checkpoint(path)
    assert checkpoint.label_space.names[-1] == "k"

    def load_saved_config(opts):
        return get_config(
            FORMATS_DIRECTORY / f"v{version}/config.yaml", ["MODEL.WEIGHTS", path, *opts]
        )

    build_config = checkpoint.config if source == "checkpoint" else load_saved_config
    loaded = DefaultPredictor(build_config(FLOAT32)).model.state_dict()
    torch.testing.assert_close(dict(loaded), content["model"], rtol=0, atol=0)
    expected = np.load(FORMATS_DIRECTORY / f"v{version}_outputs.npz")
    for name, actual in compute_outputs(build_config).items():
        assert np.linalg.norm(actual - expected[name]) < 1e-4 * np.linalg.norm(expected[name])
