"""The shared cases: small datasets in common user layouts, each with its expected result."""

import importlib
import json
import re
import shutil
import sys

import numpy as np
import pytest
import rasterio
from PIL import Image

import afa_d2
from afa_d2 import UserError

from ..helpers import (
    TINY,
    extract_manifests,
    read_dataset_info,
    read_dataset_labels,
    read_labels_by_stem,
    run_cli,
)

MESSAGES = {
    "a_few_stray_pixels": r"in \d+ pixels.*`\* ignore`",
    "palette_per_file_no_colours": r"\(40, 200, 60\).*classes.txt.*indices are no labels",
    "palette_per_file_other_colours": "colours that belong to no class",
    "labels_from_one": "off by one and flower is never seen",
    "val_copied_from_train": "also training images",
    "make_field_of_view_masks": r"two different sets of labels.*mask/.*1st_manual/",
    "make_geojson_line_strings": "5 annotations enclose no area",
    "make_geojson_outside_image": r"entirely outside.*s1\.geojson",
    "make_coco_duplicate_image_ids": "have the id 0",
    "make_yolo_pose_labels": "kpt_shape",
    "make_second_batch_directory": r"(?s)labels: new_batch/masks.*exclude: \[new_batch\]",
    "make_coco_short_run_lengths": "id 1 has run lengths that sum to 30",
    "make_coco_nan_vertex": "id 1 has a coordinate that is NaN",
    "make_unmatched_split_entry": r"train\.txt is not UTF-8 text, at line 2",
    "make_free_title_above_names": "'Greenhouse survey', may be a title",
    "make_untagged_fill_value": r"s1\.tif: a fill value",
    "make_coco_without_annotations": "`annotations` are empty",
    "make_instance_id_masks": "(?s)look like instance ids.*format: instance_masks",
    "make_nifti_volumes": "holds volumes",
}


@pytest.fixture(scope="module")
def cases(shared_directory, tmp_path_factory):
    if sys.version_info < (3, 11):
        pytest.skip("export_cases.py needs sqlite3's serialize, from Python 3.11")
    roots_by_kind = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(shared_directory / "cases")
        patch.setattr("sys.dont_write_bytecode", True)
        for module_name in ("make_cases", "export_cases"):  # the second replaces the first's list
            importlib.import_module(module_name)
            write_all = importlib.import_module("make_cases").write_all
            for kind, root in write_all(tmp_path_factory.mktemp("cases")):
                roots_by_kind.setdefault(kind, {})[root.name] = root
    assert sum(name.startswith("make_") for x in roots_by_kind.values() for name in x) == 43
    return roots_by_kind


def run_check_data(root):
    run_cli(
        "check-data", root / "data", "--output", root / "out", "--json", root / "out.json", *TINY
    )
    return json.loads((root / "out.json").read_text())


@pytest.mark.slow
def test_valid_cases_give_expected_labels(cases):
    for name, root in cases["read"].items():
        names, splits = read_dataset_labels(root / "data")
        assert names == json.loads((root / "truth/names.json").read_text()), name
        expected = [np.asarray(Image.open(path)) for path in sorted(root.glob("truth/*.png"))]
        labels = splits["train"] + splits["val"]
        if name == "layout_no_split":
            labels.sort(key=np.ndarray.tobytes)
            expected.sort(key=np.ndarray.tobytes)
        # The case's vertices are pixel indices and COCO's are corners: one row and column differ.
        tolerance = 0.02 if name == "polygons_coco" else 0
        for actual, truth in zip(labels, expected, strict=True):
            assert (actual != truth).mean() <= tolerance, name
        assert not run_check_data(root)["warnings"], name


def test_invalid_cases_warn_or_raise_with_their_cause(cases):
    for name, root in cases["warn"].items():
        assert re.search(MESSAGES[name], " ".join(run_check_data(root)["warnings"]))
    for name, root in cases["stop"].items():
        with pytest.raises(SystemExit, match=MESSAGES[name]):
            run_check_data(root)


@pytest.mark.parametrize(
    "name, choice_index, image_count",
    [
        ("make_field_of_view_masks", 1, 5),
        ("make_instance_id_masks", 0, 5),
        ("make_second_batch_directory", 0, 6),
        ("make_second_batch_directory", 1, 5),
    ],
)
def test_printed_manifest_resolves_the_error(cases, tmp_path, name, choice_index, image_count):
    root = shutil.copytree(cases["stop"][name], tmp_path / "case")
    with pytest.raises(UserError) as error:
        read_dataset_labels(root / "data")
    (root / "data/afa_dataset.yaml").write_text(extract_manifests(error.value)[choice_index])
    splits = read_dataset_labels(root / "data")[1]
    assert len(splits["train"] + splits["val"]) == image_count
    expected = [np.asarray(Image.open(path)) for path in sorted(root.glob("truth/val*.png"))]
    np.testing.assert_equal(splits["val"], expected)


def test_untagged_fill_value_is_outside_the_range(cases):
    info = read_dataset_info(cases["warn"]["make_untagged_fill_value"] / "data")
    assert 0 <= info.ranges[0][0] < info.ranges[0][1] <= 1


@pytest.mark.parametrize(
    "name, band_count",
    [("grey_16_bit", 1), ("four_bands_16_bit", 4), ("infrared_tagged_as_alpha", 4)],
)
def test_model_receives_every_band(cases, name, band_count):
    root = cases["read"][name]
    model = afa_d2.train(root / "data", root / "run", opts=TINY)
    assert model.channels == len(model.ranges) == band_count
    assert model(next(root.glob("data/val/images/*"))).labels.shape == (64, 64)


@pytest.mark.slow
def test_predictions_keep_georeference_and_round_trip_as_masks(cases):
    for root in cases["predict"].values():
        images = root / "data/val/images"
        masks = root / "data/val/masks"
        model = afa_d2.train(root / "data", root / "run", opts=TINY)
        shutil.rmtree(masks)
        run_cli(
            "predict", images, "--weights", root / "run/model_best.pth", "--output", root / "out"
        )
        shutil.copytree(root / "out", masks, ignore=shutil.ignore_patterns("overlays"))
        read_back = read_labels_by_stem(root / "data")
        for image in images.iterdir():
            assert (read_back[image.stem] == np.array(model.class_names)[model(image).labels]).all()
            if image.suffix == ".tif":
                with rasterio.open(image) as source, rasterio.open(masks / image.name) as output:
                    assert (output.crs, output.transform) == (source.crs, source.transform)
