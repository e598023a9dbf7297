"""Overwrite protection, atomic writes and locking of output directories."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from afa_d2 import Predictor, Trainer, UserError, get_config
from afa_d2.utils.file_io import OutputDirectory
from benchmarks.baseline import Baseline

from ..helpers import (
    ROOT,
    TINY,
    limit_file_size,
    make_random_image,
    read_directory_contents,
    read_validation_scores,
    run_cli,
    save_image,
    wait_for_file,
)


@given(st.lists(st.tuples(st.sampled_from(["a", "b", "user"]), st.sampled_from("xy"))))
def test_file_is_replaced_only_by_its_last_writer(tmp_path_factory, writes):
    directory, last_writes = tmp_path_factory.mktemp("outputs"), {}
    for index, (writer, name) in enumerate(writes):
        if writer == "user":
            (directory / name).write_text(str(index))
        elif last_writes.get(name, (writer,))[0] == writer:
            OutputDirectory(directory, writer).write(name, str(index))
        else:
            with pytest.raises(UserError, match="--overwrite"):
                OutputDirectory(directory, writer).write(name, str(index))
            continue
        last_writes[name] = writer, str(index)
    assert {name: (directory / name).read_text() for name in last_writes} == {
        k: x[1] for k, x in last_writes.items()
    }


def test_output_index_survives_copy_and_truncated_line(tmp_path):
    OutputDirectory(tmp_path / "a", "x").write("sub/file", "1")
    with (tmp_path / "a/.afa_d2/ledger.jsonl").open("a") as index_file:
        index_file.write('\n["sub/fi')
    copied_directory = shutil.copytree(
        tmp_path / "a", tmp_path / "b", copy_function=shutil.copyfile
    )
    for content in "23":
        OutputDirectory(copied_directory, "x").write("sub/file", content)
    assert (copied_directory / "sub/file").read_text() == "3"


def test_only_allowed_modules_open_files_for_writing():
    write_calls = ("write_bytes(", "write_text(", "imwrite(", '"w")', '"wb")', "extractall(")
    actual = {
        path.name
        for path in (ROOT / "afa_d2").rglob("*.py")
        for line in path.read_text().splitlines()
        if any(call in line for call in write_calls) and ".stage_file(" not in line
    }
    # These modules write to a directory that they have just created, to the null device, or to
    # a staging path from `OutputDirectory`.
    assert actual == {"file_io.py", "demo.py", "model_zoo.py", "compare.py", "raster.py"}


def test_predict_preserves_ground_truth_and_edited_masks(
    converged_run_directory, shapes_dataset, tmp_path
):
    dataset_root = shutil.copytree(shapes_dataset, tmp_path / "data")
    predict_arguments = [
        "predict",
        "--weights",
        converged_run_directory / "model_final.pth",
        dataset_root / "val/images",
        "--output",
    ]
    before = read_directory_contents(dataset_root)
    with pytest.raises(SystemExit, match=r"masks/000\.png.*--overwrite"):
        run_cli(*predict_arguments, dataset_root / "val/masks")
    assert read_directory_contents(dataset_root) == before

    run_cli(*predict_arguments, tmp_path / "out")
    save_image(tmp_path / "out/001.png", np.zeros((64, 64), np.uint8))
    with pytest.raises(SystemExit, match=r"out/001\.png"):
        run_cli(*predict_arguments, tmp_path / "out")
    run_cli(*predict_arguments, tmp_path / "out", "--overwrite")
    assert np.any(Image.open(tmp_path / "out/001.png"))
    with pytest.raises(SystemExit, match="Give another --output"):
        run_cli(*predict_arguments, dataset_root / "val/images", "--overwrite")


@pytest.mark.slow
@pytest.mark.parametrize("command", ["convert", "score", "report", "export", "benchmark", "check"])
def test_commands_require_overwrite_to_replace_user_file(
    command, trained_run_directory, shapes_dataset, tmp_path
):
    output_names = {"report": "confusion.png", "export": "a.onnx", "check": "augmented_samples.jpg"}
    target = tmp_path / output_names.get(command, "model.pth")
    target.write_text("user data")
    score_arguments = [
        "score",
        "--dataset",
        shapes_dataset,
        "--predictions",
        shapes_dataset / "val/masks",
    ]
    config_arguments = ["--config-file", "cityscapes/afa_dla34.yaml"]
    if command == "convert":
        state = {f"net.{key}": x for key, x in Baseline("dla34").state_dict().items()}
        torch.save({"state_dict": state}, tmp_path / "authors.ckpt")
    arguments = {
        "convert": ["convert", tmp_path / "authors.ckpt", target, *config_arguments],
        "score": [*score_arguments, "--json", target],
        "report": [*score_arguments, "--output", tmp_path],
        "export": [
            "export",
            "--weights",
            trained_run_directory / "model_final.pth",
            "--output",
            target,
        ],
        "benchmark": ["benchmark", *config_arguments, *TINY, "--repeats", 1, "--json", target],
        "check": ["check-data", shapes_dataset, "--output", tmp_path],
    }[command]
    with pytest.raises(SystemExit, match="--overwrite"):
        run_cli(*arguments)
    assert target.read_text() == "user data"
    if command != "export":  # export is too slow to repeat
        run_cli(*arguments, "--overwrite")
        assert target.read_bytes() != b"user data"
        run_cli(*arguments)


@pytest.mark.slow
def test_training_preserves_user_config(shapes_dataset, tmp_path):
    text = "# why this rate\n_BASE_: folder/demo.yaml\nSOLVER:\n  BASE_LR: 0.003\n"
    (tmp_path / "config.yaml").write_text(text)
    arguments = [
        "train",
        shapes_dataset,
        "--config-file",
        tmp_path / "config.yaml",
        "--output",
        tmp_path,
        *TINY,
    ]
    run_cli(*arguments)
    run_cli(*arguments, "--resume", "SOLVER.MAX_ITER", 3)
    assert (tmp_path / "config.yaml").read_text() == text
    (saved_path,) = tmp_path.glob("config_*.yaml")
    assert (get_config(saved_path).SOLVER.BASE_LR, get_config(saved_path).SOLVER.MAX_ITER) == (
        0.003,
        3,
    )


def test_each_checkpoint_has_separate_scores_directory(converged_run_directory, tmp_path):
    run_directory = shutil.copytree(converged_run_directory, tmp_path / "run")
    before = read_directory_contents(run_directory / "inference/afa_folder_val")
    (earlier_checkpoint,) = run_directory.glob("model_0*.pth")
    arguments = [
        "train",
        "--eval-only",
        "--config-file",
        run_directory / "config.yaml",
        "OUTPUT_DIR",
        run_directory,
    ]
    for _ in range(2):
        run_cli(*arguments, "MODEL.WEIGHTS", earlier_checkpoint)
    assert read_directory_contents(run_directory / "inference/afa_folder_val") == before
    (scores_directory,) = run_directory.glob("inference/afa_folder_val_*")
    logged_metrics = next(
        json.loads(x)
        for x in (run_directory / "metrics.json").read_text().splitlines()
        if "mIoU" in x
    )
    assert (
        json.loads((scores_directory / "scores.json").read_text())["mIoU"]
        == logged_metrics["afa_folder_val/mIoU"]
    )
    assert logged_metrics["afa_folder_val/mIoU"] != read_validation_scores(run_directory)["mIoU"]
    assert (
        scores_directory.name.endswith(earlier_checkpoint.stem)
        and str(scores_directory) in (run_directory / "log.txt").read_text()
    )


def test_resuming_finished_run_changes_no_file(trained_run_directory, tmp_path):
    run_directory = shutil.copytree(trained_run_directory, tmp_path / "run")
    before = read_directory_contents(run_directory)
    arguments = [
        "--config-file",
        run_directory / "config.yaml",
        "OUTPUT_DIR",
        run_directory,
        "SOLVER.BASE_LR",
        0.5,
    ]
    run_cli("train", "--resume", *arguments)
    assert read_directory_contents(run_directory) == before


def test_resume_rejects_directory_with_only_best_checkpoint(
    trained_run_directory, build_train_arguments, tmp_path
):
    shutil.copy(trained_run_directory / "model_best.pth", tmp_path)
    before = read_directory_contents(tmp_path)
    with pytest.raises(SystemExit, match=r"model_best\.pth has no optimizer.*Fine-tune"):
        run_cli("train", "--resume", *build_train_arguments(tmp_path))
    assert read_directory_contents(tmp_path) == before


def test_resume_rejects_best_checkpoint_of_another_run(
    trained_run_directory, build_train_arguments, tmp_path
):
    run_cli("train", *build_train_arguments(tmp_path))
    shutil.copy(trained_run_directory / "model_best.pth", tmp_path)
    with pytest.raises(SystemExit, match="not from the run"):
        run_cli("train", "--resume", *build_train_arguments(tmp_path, "SOLVER.MAX_ITER", 3))


@pytest.mark.slow
def test_overwrite_replaces_run_files_and_preserves_user_files(
    trained_run_directory, build_train_arguments, tmp_path
):
    run_directory = shutil.copytree(trained_run_directory, tmp_path / "run")
    (run_directory / "notes.txt").write_text("mine")
    run_cli("train", "--overwrite", *build_train_arguments(run_directory))
    assert {path.name: torch.load(path)["updates"] for path in run_directory.glob("*.pth")} == {
        "model_best.pth": 2,
        "model_final.pth": 2,
    }
    assert (
        len((run_directory / "metrics.json").read_text().splitlines()) == 1
        and (run_directory / "notes.txt").exists()
    )


def test_run_directory_is_locked_until_process_exits(build_train_arguments, tmp_path):
    arguments = build_train_arguments(tmp_path, "--resume", "SOLVER.CHECKPOINT_PERIOD", 1)
    long_run_command = [
        sys.executable,
        ROOT / "train_net.py",
        *arguments,
        "SOLVER.MAX_ITER",
        "100000",
    ]
    with subprocess.Popen(long_run_command) as process:
        try:
            wait_for_file(tmp_path / "last_checkpoint", process)
            for extra_arguments in ([], ["--overwrite"]):
                with pytest.raises(SystemExit, match="Another run is using"):
                    run_cli("train", *arguments, *extra_arguments)
        finally:
            process.kill()
    trainer = Trainer(get_config(tmp_path / "config.yaml"))
    trainer.resume_or_load()
    trainer.max_iter = trainer.start_iter + 1
    trainer.train()
    assert trainer.start_iter > 0 and (tmp_path / "model_final.pth").exists()


def test_full_disk_preserves_earlier_predictions(trained_run_directory, tmp_path):
    source = save_image(tmp_path / "a.png", make_random_image(np.random.default_rng(0), (300, 300)))
    arguments = [
        "predict",
        "--weights",
        trained_run_directory / "model_final.pth",
        source,
        "--output",
        tmp_path / "o",
    ]
    run_cli(*arguments)
    before = read_directory_contents(tmp_path / "o")
    with limit_file_size(4096), pytest.raises(SystemExit, match="Free some disk space"):
        run_cli(*arguments, "TEST.FLIP", True)
    after = read_directory_contents(tmp_path / "o")
    assert after.pop("UNFINISHED.txt") and after == before


def test_interrupted_predict_is_marked_unfinished_and_resumes(
    trained_run_directory, shapes_dataset, tmp_path, monkeypatch
):
    arguments = [
        "predict",
        "--weights",
        trained_run_directory / "model_final.pth",
        shapes_dataset / "train/images",
        "--output",
    ]
    run_cli(*arguments, tmp_path / "whole")
    run_cli(*arguments, tmp_path / "out", "TEST.FLIP", True, "--confidence")
    original_write, original_logits, predicted_images = (
        OutputDirectory.write,
        Predictor.predict_logits,
        [],
    )

    def write_or_interrupt(self, name, *args):
        if "004" in str(name) or "005" in str(name):
            raise KeyboardInterrupt
        original_write(self, name, *args)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(OutputDirectory, "write", write_or_interrupt)
        run_cli(*arguments, tmp_path / "out")
    with pytest.raises(SystemExit, match="has not finished"):
        run_cli("score", "--dataset", shapes_dataset, "--predictions", tmp_path / "out")
    monkeypatch.setattr(
        Predictor,
        "predict_logits",
        lambda self, x: predicted_images.extend(x) or original_logits(self, x),
    )
    run_cli(*arguments, tmp_path / "out")
    assert len(predicted_images) == 2 and read_directory_contents(
        tmp_path / "out"
    ) == read_directory_contents(tmp_path / "whole")
