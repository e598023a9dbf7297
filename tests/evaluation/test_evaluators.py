"""Segmentation evaluators, SegFix and submission writers."""

import json
import shutil
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask
from scipy.io import savemat

from afa_d2 import UserError
from afa_d2.data import load_records
from afa_d2.data.datasets.cityscapes import LABEL_IDS
from afa_d2.evaluation import build_evaluator
from afa_d2.evaluation.confusion_matrix import count_confusion, sum_confusions
from afa_d2.evaluation.offline import evaluate_saved_predictions
from benchmarks.official import evaluate_with_cityscapesscripts

from ..helpers import (
    convert_to_train_ids,
    make_block_map,
    run_cli,
    save_image,
    write_bdd100k,
    write_cityscapes,
)


def run_evaluator(evaluator, predictions):
    """Pass ``predictions``, keyed by image id, as model outputs, and return the metrics."""
    for record in evaluator.records.values():
        labels = torch.from_numpy(predictions[record["image_id"]]).long()
        logits = torch.nn.functional.one_hot(labels, len(evaluator.label_space)).permute(2, 0, 1)
        evaluator.process([{"file_name": record["file_name"]}], [{"sem_seg": logits.float()}])
    return evaluator.evaluate()["sem_seg"]


def add_label_noise(ground_truth, num_classes=19):
    """Return predictions that are correct in about half of their pixels."""
    rng = np.random.default_rng(0)

    def corrupt(labels):
        is_corrupted = make_block_map(rng, 2, labels.shape, 5).astype(bool) | (
            labels >= num_classes
        )
        return np.where(
            is_corrupted, make_block_map(rng, num_classes, labels.shape, 6), labels
        ).astype(np.uint8)

    return {name: corrupt(labels) for name, labels in ground_truth.items()}


@given(st.lists(st.tuples(*[st.sampled_from([0, 1, 2, 255])] * 2), min_size=1))
def test_confusion_matrix_counts_pixels(pairs):
    expected = np.zeros((3, 4), int)
    for ground_truth, prediction in pairs:
        if ground_truth != 255:
            expected[ground_truth, min(prediction, 3)] += 1
    true_labels, predicted_labels = np.uint8(pairs).T
    actual = count_confusion(true_labels, predicted_labels, num_classes=3)
    np.testing.assert_array_equal(sum_confusions([actual], 3), expected)


@pytest.mark.parametrize("frame_count, size, num_classes", [(3, (64, 128), 19), (1, (24, 32), 15)])
def test_cityscapes_metrics_equal_cityscapesscripts(
    datasets_root, tmp_path, frame_count, size, num_classes
):
    ground_truth = write_cityscapes(datasets_root, "val", frame_count, size)
    predictions = add_label_noise(
        {stem: convert_to_train_ids(ids) for stem, ids in ground_truth.items()}, num_classes
    )
    for stem, labels in predictions.items():
        save_image(tmp_path / "predictions" / f"{stem}_leftImg8bit.png", labels)
        save_image(tmp_path / "official" / f"{stem}.png", np.uint8(LABEL_IDS.values)[labels])
    official = evaluate_with_cityscapesscripts(
        load_records("afa_cityscapes_val"), tmp_path / "official"
    )
    expected = {
        "mIoU": official["averageScoreClasses"],
        "iIoU": official["averageScoreInstClasses"],
        "category_mIoU": official["averageScoreCategories"],
        "category_iIoU": official["averageScoreInstCategories"],
    }
    for column, key, names in [
        ("IoU", "classScores", LABEL_IDS.names),
        ("iIoU", "classInstScores", LABEL_IDS.names),
        ("category_IoU", "categoryScores", official["categoryScores"].keys() - {"void"}),
        ("category_iIoU", "categoryInstScores", official["categoryScores"].keys() - {"void"}),
    ]:
        expected |= {f"{column}-{name}": official[key][name] for name in names}
    expected = {key: 100 * value for key, value in expected.items()}

    in_memory = run_evaluator(build_evaluator("afa_cityscapes_val"), predictions)
    options = ["--predictions", tmp_path / "predictions", "--json", tmp_path / "scores.json"]
    run_cli("score", "--dataset", "afa_cityscapes_val", *options)
    saved = json.loads((tmp_path / "scores.json").read_text())
    saved = {key: np.nan if value is None else value for key, value in saved.items()}
    for metrics in (in_memory, saved):
        actual = {key: metrics[key] for key in expected}
        assert actual == pytest.approx(expected, abs=1e-6, nan_ok=True)


@pytest.mark.parametrize(
    "ground_truth, prediction, expected",
    [
        ("masks/gt", "masks/pred", (61.734694, 81.271478, 90.918367, 95.0)),
        ("masks/gt_plus", "masks/pred", (31.911058, 81.271478, 46.454327, 47.5)),
        (
            "scalabel/sem_seg_sample.json",
            "scalabel/sem_seg_preds.json",
            (77.693677, 85.080739, 95.965808, 97.592653),
        ),
        ("scalabel/sem_seg_sample.json", "scalabel/sem_seg_preds_empty.json", (0, 0, 0, 0)),
    ],
)
def test_bdd100k_metrics_equal_the_toolkit(
    shared_directory, datasets_root, ground_truth, prediction, expected
):
    cases = shared_directory / "data/samples/bdd100k_eval"
    labels = datasets_root / "bdd100k/labels/sem_seg"
    if ground_truth.endswith(".json"):
        (labels / "rles").mkdir(parents=True)
        shutil.copy(cases / ground_truth, labels / "rles/sem_seg_val.json")
        names = [frame["name"] for frame in json.loads((cases / ground_truth).read_text())]
    else:
        shutil.copytree(cases / ground_truth, labels / "masks/val")
        names = [f"{path.stem}.jpg" for path in (cases / ground_truth).iterdir()]
    for name in names:
        save_image(datasets_root / "bdd100k/images/10k/val" / name, Image.new("RGB", (8, 8)))
    metrics = evaluate_saved_predictions("afa_bdd100k_val", cases / prediction)
    actual = [metrics[key] for key in ("mIoU", "mAcc", "fIoU", "pAcc")]
    assert actual == pytest.approx(expected, abs=1e-6)


def test_bdd100k_sample_masks_equal_their_rle(shared_directory, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(shared_directory / "data/samples"))
    rle = shared_directory / "data/samples/bdd100k/labels/sem_seg/rles/sem_seg_val.json"
    assert len(load_records("afa_bdd100k_val")) == 2
    assert evaluate_saved_predictions("afa_bdd100k_val", rle)["mIoU"] == 100


def test_absent_predicted_class_lowers_miou_on_cityscapes_but_not_bdd100k(datasets_root):
    prediction = np.uint8([[0, 0, 0, 5]])
    (name,) = write_bdd100k(datasets_root, "val", 1)
    (stem,) = write_cityscapes(datasets_root, "val", 1)
    save_image(next(datasets_root.rglob(f"{name}.png")), np.zeros((1, 4), np.uint8))
    for path in datasets_root.rglob("*Ids.png"):
        save_image(path, np.full((1, 4), 7, np.uint8))
    assert run_evaluator(build_evaluator("afa_bdd100k_val"), {name: prediction})["mIoU"] == 75
    assert run_evaluator(build_evaluator("afa_cityscapes_val"), {stem: prediction})["mIoU"] == 37.5


@pytest.mark.parametrize(
    "corrupt, message",
    [
        (lambda path: path.unlink(), "no prediction for vala_000000"),
        (lambda path: save_image(path, np.zeros((8, 8), np.uint8)), "64×128.*8×8"),
        (lambda path: save_image(path, np.full((64, 128), 26, np.uint8)), "label 26"),
    ],
)
def test_invalid_saved_predictions_raise(datasets_root, tmp_path, corrupt, message):
    ground_truth = write_cityscapes(datasets_root, "val")
    paths = [
        save_image(tmp_path / f"masks/{stem}_leftImg8bit.png", convert_to_train_ids(label_ids))
        for stem, label_ids in ground_truth.items()
    ]
    corrupt(paths[0])
    with pytest.raises(UserError, match=message):
        evaluate_saved_predictions("afa_cityscapes_val", tmp_path / "masks")


def test_segfix_samples_each_label_at_twice_its_offset(datasets_root):
    (stem,) = write_cityscapes(datasets_root, "val", frames=1, size=(8, 8))
    with pytest.raises(UserError, match="offset_hrnext"):
        build_evaluator("afa_cityscapes_val", segfix=True)
    offsets = np.random.default_rng(0).integers(-1, 2, (8, 8, 2)).astype(np.int8)
    directory = datasets_root / "cityscapes/offset_semantic/val/offset_pred/semantic/offset_hrnext"
    directory.mkdir(parents=True)
    savemat(directory / f"{stem}_leftImg8bit.mat", {"mat": offsets})
    labels = np.arange(64, dtype=np.uint8).reshape(8, 8)
    rows, columns = np.clip(np.indices((8, 8)) + 2 * offsets.transpose(2, 0, 1), 0, 7)
    refine = build_evaluator("afa_cityscapes_val", segfix=True).refine
    np.testing.assert_array_equal(refine({"image_id": stem}, labels), labels[rows, columns])


def test_cityscapes_submission_contains_label_ids(datasets_root, tmp_path):
    predictions = add_label_noise(write_cityscapes(datasets_root, "test"))
    run_evaluator(build_evaluator("afa_cityscapes_test", tmp_path), predictions)
    with zipfile.ZipFile(tmp_path / "submission.zip") as archive:
        actual = {name: Image.open(archive.open(name)) for name in archive.namelist()}
        assert {mask.mode for mask in actual.values()} == {"L"}
        np.testing.assert_equal(
            {name: np.asarray(mask) for name, mask in actual.items()},
            {
                f"{stem}_leftImg8bit.png": np.uint8(LABEL_IDS.values)[labels]
                for stem, labels in predictions.items()
            },
        )


def test_bdd100k_submission_contains_masks_and_rle(datasets_root, tmp_path):
    predictions = add_label_noise(write_bdd100k(datasets_root, "test"))
    run_evaluator(build_evaluator("afa_bdd100k_test", tmp_path), predictions)
    frames = json.loads((tmp_path / "submission.json").read_text())
    assert [frame["name"] for frame in frames] == [f"{name}.jpg" for name in predictions]
    for frame, (name, labels) in zip(frames, predictions.items(), strict=True):
        np.testing.assert_array_equal(Image.open(tmp_path / "masks" / f"{name}.png"), labels)
        assert len(frame["labels"]) == len(np.unique(labels))
        for region in frame["labels"]:
            assert isinstance(region["id"], str)
            expected = labels == LABEL_IDS.names.index(region["category"])
            np.testing.assert_array_equal(coco_mask.decode(region["rle"]), expected)


def test_incomplete_submission_is_not_written(datasets_root, tmp_path):
    write_cityscapes(datasets_root, "test")
    with pytest.raises(UserError, match="would lack"):
        build_evaluator("afa_cityscapes_test", tmp_path).evaluate()
    assert not (tmp_path / "submission.zip").exists()
