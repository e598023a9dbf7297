"""Prostate MRI: reading volumes, evaluating them, and writing predictions with their geometry."""

import shutil

import numpy as np
import pytest
import SimpleITK as sitk

from afa_d2 import UserError
from afa_d2.data import load_records
from afa_d2.data.datasets.prostate import GLAND
from afa_d2.data.readers import volumes
from afa_d2.evaluation.offline import evaluate_saved_predictions

from ..helpers import TINY, read_sample, read_scores, run_cli

OBLIQUE_DIRECTION = (-1, 0, 0, 0, -0.96, -0.28, 0, -0.28, 0.96)
SMALL_MODEL_OPTS = [*TINY, "MODEL.BACKBONE.WIDTH", 4, "SOLVER.MAX_ITER", 3]


def build_volume(voxels):
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing((0.6, 0.7, 3.5))
    image.SetOrigin((90, 80, -20))
    image.SetDirection(OBLIQUE_DIRECTION)
    return image


def write_volume(image, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, path)
    return path


def build_gland_labels(top=4):
    labels = np.zeros((3, 20, 24), np.uint8)
    labels[1:, top:12, 5:15] = 1
    return labels


def simulate_scan(labels):
    noise = np.random.default_rng(0).normal(300, 20, labels.shape)
    return (noise + 900.0 * labels).astype(np.int16)


def assert_same_geometry(path, source):
    actual = sitk.ReadImage(path)
    expected = sitk.ReadImage(source)
    expected = expected[:, :, :, 0] if expected.GetDimension() == 4 else expected
    assert actual.GetSize() == expected.GetSize()
    for getter in (sitk.Image.GetOrigin, sitk.Image.GetSpacing, sitk.Image.GetDirection):
        assert getter(actual) == pytest.approx(getter(expected), abs=1e-3)


@pytest.fixture
def promise12(datasets_root):
    directory = datasets_root / "PROMISE12/training_data"
    for case in ("Case00", "Case01", "Case05"):
        write_volume(build_volume(simulate_scan(build_gland_labels())), directory / f"{case}.mhd")
        write_volume(
            build_volume(build_gland_labels().astype(np.int8)),
            directory / f"{case}_segmentation.mhd",
        )
    return directory


@pytest.mark.parametrize("axes", ["LPS", "RAS", "PIR", "SLA"])
@pytest.mark.parametrize("name", ["a.nii.gz", "a.NII", "a.mha", "a.mhd"])
def test_volumes_round_trip_in_every_format_and_axis_order(tmp_path, name, axes):
    expected = volumes.read_scan(
        write_volume(build_volume(simulate_scan(build_gland_labels())), tmp_path / "plain.mha")
    ).voxels
    source = write_volume(
        sitk.DICOMOrient(build_volume(simulate_scan(build_gland_labels())), axes),
        tmp_path / name.lower(),
    )
    source = source.rename(tmp_path / name)
    scan = volumes.read_scan(source)
    np.testing.assert_array_equal(scan.voxels, expected)
    target = tmp_path / f"out_{name.lower()}"
    volumes.write_label_volume((scan.voxels[..., 0] > 128).astype(np.uint8), scan.geometry, target)
    assert_same_geometry(target, source)
    actual = sitk.GetArrayFromImage(sitk.ReadImage(target))
    intensities = sitk.GetArrayFromImage(sitk.ReadImage(source))
    np.testing.assert_array_equal(actual, intensities > 750)


def test_slices_match_their_labels_and_splits_are_by_case(promise12):
    cases = {
        split: {record["image_id"] for record in load_records(f"afa_promise12_{split}")}
        for split in ("train", "val")
    }
    assert cases == {"train": {"Case01"}, "val": {"Case00", "Case05"}}
    records = load_records("afa_promise12_trainval")
    assert len(records) == 9
    for image, labels in map(read_sample, records):
        np.testing.assert_array_equal(image > 128, labels[..., None].repeat(3, 2))


def test_metrics_are_averaged_over_volumes(promise12, tmp_path):
    write_volume(build_volume(build_gland_labels()), tmp_path / "saved/Case00.nii.gz")
    write_volume(
        sitk.DICOMOrient(build_volume(build_gland_labels(top=8)), "LPS"),
        tmp_path / "saved/Case05.nii.gz",
    )
    metrics = evaluate_saved_predictions("afa_promise12_val", tmp_path / "saved")
    assert (metrics["fgIoU-Case00"], metrics["fgIoU-Case05"], metrics["fgIoU"]) == (100, 50, 75)
    assert metrics["Dice-prostate"] == metrics["fgDice"] == pytest.approx((100 + 200 / 3) / 2)
    assert metrics["mIoU"] == pytest.approx((75 + (100 + 100 * 1280 / 1360) / 2) / 2)

    write_volume(sitk.GetImageFromArray(build_gland_labels()), tmp_path / "saved/Case05.nii.gz")
    with pytest.raises(UserError, match=r"Case05\.nii\.gz lies up to .* origin and direction"):
        evaluate_saved_predictions("afa_promise12_val", tmp_path / "saved")
    (tmp_path / "saved/Case05.nii.gz").unlink()
    with pytest.raises(UserError, match=r"no prediction for Case05\. "):
        evaluate_saved_predictions("afa_promise12_val", tmp_path / "saved")


def test_promise12_training_prediction_and_evaluation(promise12, tmp_path):
    run_cli(
        "check-data",
        "--config-file",
        "promise12/bpnet_s4.yaml",
        *SMALL_MODEL_OPTS,
        "OUTPUT_DIR",
        tmp_path,
    )
    run_cli(
        "train",
        "--config-file",
        "promise12/bpnet_s4.yaml",
        *SMALL_MODEL_OPTS,
        "OUTPUT_DIR",
        tmp_path,
    )
    weights = tmp_path / "model_final.pth"
    results = tmp_path / "inference/afa_promise12_val"
    scans = [promise12 / f"{case}.mhd" for case in ("Case00", "Case05")]
    run_cli("predict", "--weights", weights, *scans, "--output", tmp_path / "out")
    assert (tmp_path / "out/overlays/Case00.jpg").exists()
    for directory in (results / "predictions", tmp_path / "out"):
        assert_same_geometry(directory / "Case05.mhd", scans[1])
        expected = read_scores(results / "scores.json")
        assert evaluate_saved_predictions("afa_promise12_val", directory) == pytest.approx(expected)
    with pytest.raises(SystemExit, match="would overwrite"):
        run_cli("predict", "--weights", weights, scans[0], "--output", promise12)


@pytest.mark.slow
def test_decathlon_labels_with_two_modalities(shared_directory, datasets_root, tmp_path):
    task = datasets_root / "Task05_Prostate"
    source = shared_directory / "data/samples/msd_prostate/Task05_Prostate/labelsTr/prostate_37.nii"
    ground_truth = sitk.ReadImage(source)
    (task / "labelsTr").mkdir(parents=True)
    shutil.copyfile(source, task / "labelsTr/prostate_37.nii")
    (task / "labelsTr/._prostate_37.nii").write_text("as in the archive")
    t2, adc = (
        sitk.AdditiveGaussianNoise(
            sitk.Cast(ground_truth >= label, sitk.sitkFloat32) * 700, 20, seed=label
        )
        for label in (1, 2)
    )
    scan = write_volume(sitk.JoinSeries([t2, adc]), task / "imagesTr/prostate_37.nii.gz")
    write_volume(sitk.JoinSeries([t2, adc])[:64, :64, :2, :], task / "imagesTs/prostate_03.nii.gz")
    samples = [read_sample(record) for record in load_records("afa_msd_prostate_train")]
    images = np.stack([image for image, _ in samples])
    labels = np.stack([slice_labels for _, slice_labels in samples])
    assert images.shape == (15, 256, 256, 3)
    assert set(np.unique(labels)) == {0, 1, 2}
    np.testing.assert_array_equal(images[..., :2] > 128, labels[..., None] >= [1, 2])

    opts = ["DATASETS.TEST", "afa_msd_prostate_test", "OUTPUT_DIR", tmp_path]
    run_cli("train", "--config-file", "msd_prostate/bpnet_s4.yaml", *SMALL_MODEL_OPTS, *opts)
    (written,) = tmp_path.glob("inference/afa_msd_prostate_test/predictions/*")
    assert_same_geometry(written, task / "imagesTs/prostate_03.nii.gz")
    weights = tmp_path / "model_final.pth"
    inputs = write_volume(t2, tmp_path / "t2.nii"), scan
    with pytest.raises(SystemExit, match=r"t2\.nii has 1 modalities.*T2 and ADC"):
        run_cli("predict", "--weights", weights, *inputs, "--output", tmp_path / "out")
    assert_same_geometry(tmp_path / "out/prostate_37.nii.gz", source)


def test_invalid_volume_errors_name_the_file_and_the_cause(promise12, tmp_path, monkeypatch):
    (tmp_path / "text.nii").write_text("not a volume")
    write_volume(build_volume(build_gland_labels() * 7), tmp_path / "seven.mha")
    write_volume(sitk.Image(8, 8, sitk.sitkUInt8), tmp_path / "flat.mha")
    write_volume(sitk.JoinSeries([build_volume(build_gland_labels())] * 2), tmp_path / "double.mha")
    expected_messages = {
        "text.nii": "Replace",
        "seven.mha": "label 7",
        "flat.mha": "3-D",
        "double.mha": "3-D",
    }
    for name, message in expected_messages.items():
        with pytest.raises(UserError, match=f"{name}.*{message}"):
            volumes.read_label_volume(tmp_path / name, GLAND)
    with pytest.raises(UserError, match="NaN"):
        volumes.read_scan(
            write_volume(build_volume(np.full((2, 2, 2), np.nan)), tmp_path / "nan.mha")
        )

    load_records("afa_promise12_train")
    (promise12 / "Case01.raw").write_bytes(b"cut short")
    with pytest.raises(UserError, match=r"Cannot read .*Case01\.mhd"):
        load_records("afa_promise12_train")
    monkeypatch.setattr(volumes, "MAX_VOXELS", 1000)
    with pytest.raises(UserError, match="over the limit"):
        volumes.read_scan(tmp_path / "seven.mha")
