"""Manifests: their syntax, mixed sources, and the copy that a command saves."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import afa_d2
from afa_d2 import UserError
from afa_d2.data.formats.class_list import format_class_list, read_class_list
from afa_d2.data.formats.manifest import (
    FORMAT_NAMES,
    Manifest,
    Source,
    dump_manifest,
    read_manifest,
)
from afa_d2.data.formats.registry import FORMATS

from ...helpers import TINY, read_dataset_info, read_dataset_labels, run_cli, save_image
from .exports import (
    NAMES,
    SPLITS,
    WRITERS,
    make_expected_labels,
    make_image,
    make_labels,
    write_batch,
    write_export,
    write_file,
)

MIXED_MANIFEST = """\
format: masks
splits:
  train: [{images: site_a/photos, labels: site_a/gt}, {format: labelme, labels: corrected}]
  val: [{images: site_b/photos, labels: site_b/gt}]
classes: {0: background, 10: leaf, 20: stem, 255: ignore}
unlabelled_pixels: background
exclude: [previews]
"""


@pytest.fixture
def mixed_dataset(tmp_path):
    """Sample 1 has a wrong mask, which a labelme file corrects. Sample 2 has only such a file."""
    for index, site in ((0, "site_a"), (1, "site_a"), (3, "site_b"), (4, "site_b")):
        save_image(tmp_path / f"{site}/photos/a{index}.png", make_image(index))
        save_image(tmp_path / f"{site}/gt/a{index}.png", 10 * (index != 1) * make_labels(index))
    write_batch(tmp_path / "corrected", "labelme", [1, 2])
    (tmp_path / "corrected/images/a1.png").unlink()
    path = tmp_path / "corrected/images/a1.json"
    write_file(path, json.loads(path.read_text()) | {"imagePath": "../../site_a/photos/a1.png"})
    write_batch(tmp_path / "previews", "masks", [7])
    return tmp_path


@pytest.mark.parametrize(
    "edit_text",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: (
            text.replace("splits", "Splits").replace("masks", "MASKS").replace("val:", "Valid:")
        ),
        lambda text: text.replace("site_a/", "Site_A\\").replace("unlabelled", "unlabeled"),
    ],
)
def test_sources_of_different_formats_are_mixed_and_the_last_wins(mixed_dataset, edit_text):
    (mixed_dataset / "afa_dataset.yaml").write_text(edit_text(MIXED_MANIFEST), "utf-8")
    names, splits = read_dataset_labels(mixed_dataset)
    assert names == NAMES
    np.testing.assert_equal(splits["train"], [make_labels(index) for index in (2, 0, 1)])
    np.testing.assert_equal(splits["val"], make_expected_labels()["val"])
    assert read_dataset_info(mixed_dataset).warnings == []


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("splits", "split", "Did you mean splits"),
        ("labels: site_a/gt", "label: site_a/gt", "Did you mean labels"),
        ("format: masks", "format: png", "set it to one of masks"),
        ("site_b/gt", "site_b/truth", "`labels: site_b/truth` has no image files"),
        ("  val:", "  train:", "line 4: the key 'train' is repeated"),
        ("  val:", "\tval:", "not valid YAML at line 4"),
        ("0: background", "zero: background", "has the key 'zero'"),
        ("exclude: [previews]", "", r"previews/masks/.*look like labeled data"),
        ("gt}]", "gt, unlabelled_pixels: ignore}]", "no effect on the format masks"),
    ],
)
def test_invalid_manifest_names_the_cause(mixed_dataset, old, new, message):
    write_file(mixed_dataset / "afa_dataset.yaml", MIXED_MANIFEST.replace(old, new))
    with pytest.raises(UserError, match=message):
        read_dataset_labels(mixed_dataset)


@pytest.mark.parametrize("format_name", WRITERS)
def test_check_data_saves_a_manifest_that_reads_the_same(tmp_path, format_name):
    root = write_export(tmp_path / "data", format_name)
    write_file(root / "README.md", "Notes")
    run_cli("check-data", root, "--output", root / "check", "--json", tmp_path / "a.json", *TINY)
    report = json.loads((tmp_path / "a.json").read_text())
    assert report["splits"] == {
        split: [str(root / f"{split}/images/a{index}.png") for index in indices]
        for split, indices in SPLITS.items()
    }
    assert [entry["path"] for entry in report["skipped"]] == [str(root / "README.md")]
    for path in (root, root / "check/afa_dataset.yaml"):
        np.testing.assert_equal(read_dataset_labels(path), (NAMES, make_expected_labels()))
        assert read_dataset_info(path).warnings == []


def test_manifest_is_accepted_as_data_and_saved_with_the_run(tmp_path):
    root = write_export(tmp_path / "data", "coco")
    write_batch(tmp_path / "elsewhere", "labelme", [5])
    sources = (
        "{format: coco, labels: train/instances.json}, {format: labelme, labels: ../elsewhere}"
    )
    text = f"root: data\nsplits: {{train: [{sources}], val: {{format: coco, labels: {root}/val}}}}"
    write_file(tmp_path / "mine.yaml", text)
    predictor = afa_d2.train(tmp_path / "mine.yaml", tmp_path / "run", opts=TINY)
    assert "Images: 4 train, 2 val." in (tmp_path / "run/data.txt").read_text()
    expected = afa_d2.evaluate(predictor, tmp_path / "mine.yaml", split="train")["mIoU"]
    saved_path = tmp_path / "run/afa_dataset.yaml"
    assert afa_d2.evaluate(predictor, saved_path, split="train")["mIoU"] == expected


NAME = st.text(min_size=1, max_size=12).filter(lambda x: x == x.strip() and "\0" not in x)


@given(
    st.lists(NAME | st.sampled_from(["no", "007", "#1", "a, b", "1 2 3"]), min_size=2, unique=True)
)
def test_any_class_names_round_trip(tmp_path_factory, names):
    root = tmp_path_factory.mktemp("names")
    (root / "classes.txt").write_bytes(format_class_list(names).encode())
    assert list(read_class_list(root / "classes.txt").label_space.names) == names
    classes = {str(value): name for value, name in enumerate(names)}
    sources = [Source("train", "vector", "a b", "[x]", class_property=tuple(names))]
    (root / "a.yaml").write_bytes(dump_manifest(Manifest(root, sources, classes)).encode())
    assert read_manifest(root / "a.yaml") == Manifest(root, sources, classes, [], root / "a.yaml")


def test_list_of_names_applies_to_black_and_white_masks(tmp_path):
    write_batch(tmp_path, "masks", [0])
    save_image(tmp_path / "masks/a0.png", (make_labels(0) > 0) * np.uint8(255))
    text = "splits: {train: {images: images, labels: masks}}\nclasses: [soil, plant]"
    write_file(tmp_path / "afa_dataset.yaml", text)
    expected = ["soil", "plant"], {"train": [make_labels(0) > 0]}
    np.testing.assert_equal(read_dataset_labels(tmp_path), expected)


def test_each_format_name_has_a_reader():
    assert set(FORMAT_NAMES) == FORMATS.keys() - {"cityscapes"}
