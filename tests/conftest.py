import gc
import importlib.util
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from afa_d2.tools.demo import write_dataset

from .helpers import TINY, run_cli

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # tests import it directly
# Each full collection would walk all of the libraries' objects.
gc.freeze()
gc.set_threshold(50_000)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

if "OMP_NUM_THREADS" not in os.environ and (workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT")):
    torch.set_num_threads(max(torch.get_num_threads() // int(workers), 1))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())


@pytest.fixture(scope="session", autouse=True)
def _isolated_cache(tmp_path_factory):
    """Keep tests out of the user's cache, and off the network."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FVCORE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        yield


@pytest.fixture(scope="session")
def shared_directory():
    """The directory with the authors' outputs and the real data."""
    if "AFA_D2_SHARED" not in os.environ:
        pytest.skip("AFA_D2_SHARED is not set")
    return Path(os.environ["AFA_D2_SHARED"]).resolve()


@pytest.fixture(scope="session")
def parity_cases(shared_directory):
    """The module that rebuilds the parity cases' checkpoints."""
    spec = importlib.util.spec_from_file_location(
        "parity_cases", shared_directory / "parity" / "cases.py"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def datasets_root(tmp_path, monkeypatch):
    """An empty $DETECTRON2_DATASETS."""
    root = tmp_path / "datasets"
    root.mkdir()
    monkeypatch.setenv("DETECTRON2_DATASETS", str(root))
    return root


@pytest.fixture(scope="session")
def shapes_dataset(tmp_path_factory):
    """A dataset directory with four classes. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("shapes")
    write_dataset(directory, train=6, val=3, size=64)
    return directory


@pytest.fixture(scope="session")
def build_train_arguments(shapes_dataset):
    """Returns the arguments of ``train_net.py`` for a tiny run."""

    def build_arguments(output_directory, *opts):
        paths = ["DATASETS.FOLDER", shapes_dataset, "OUTPUT_DIR", output_directory]
        return [str(x) for x in ["--config-file", "folder/demo.yaml", *TINY, *paths, *opts]]

    return build_arguments


@pytest.fixture(scope="session")
def trained_run_directory(build_train_arguments, tmp_path_factory):
    """The output directory of a short run, with OCR and SSR, on `shapes_dataset`."""
    output = tmp_path_factory.mktemp("trained")
    run_cli("train", *build_train_arguments(output, "SOLVER.MAX_ITER", 20, "TEST.EVAL_PERIOD", 10))
    return output


@pytest.fixture(scope="session")
def converged_run_directory(shapes_dataset, tmp_path_factory):
    """The output directory of a run whose predictions differ from image to image."""
    output = tmp_path_factory.mktemp("learned")
    opts = ["SOLVER.MAX_ITER", 60, "TEST.EVAL_PERIOD", 30, "MODEL.SEM_SEG_HEAD.CONVS_DIM", 0]
    run_cli(
        "train",
        shapes_dataset,
        "--output",
        output,
        *TINY,
        *opts,
        "DATALOADER.CLASS_UNIFORM.FRACTION",
        0,
    )
    return output
