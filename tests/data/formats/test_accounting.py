"""Nothing in a dataset is dropped silently."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import afa_d2
from afa_d2 import UserError
from afa_d2.data import read_labels
from afa_d2.data.formats import loading

from ...helpers import (
    extract_manifests,
    read_dataset_info,
    read_dataset_labels,
    run_cli,
    save_image,
)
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
    write_labelme,
)

DIRECTORIES = [
    "",
    "train",
    "val",
    "train/images",
    "val/images",
    "train/masks",
    "extra",
    "train/old",
]


def mutate_files(root, data):
    """Add, move, rename, duplicate or delete one file, and return the paths that are involved."""
    files = sorted(x for x in root.rglob("*") if x.is_file() and x.parent != root)
    path = data.draw(st.sampled_from(files))
    action = data.draw(st.sampled_from(["add", "move", "rename", "duplicate", "delete"]))
    directory = root / data.draw(st.sampled_from(DIRECTORIES))
    target = directory / path.name
    if action == "add":
        return [save_image(directory / "new.png", make_image(9))]
    if action == "rename" or target == path:
        target = path.with_name(
            data.draw(st.sampled_from(["b7", f"{path.stem} (1)"])) + path.suffix
        )
    if target.exists():
        return []
    target.parent.mkdir(exist_ok=True)
    if action != "delete":
        shutil.copy(path, target)
    if action != "duplicate":
        path.unlink()
    return [path] if action == "delete" else [path, target]


def is_mentioned(path, root, text):
    relative_path = path.relative_to(root)
    sample_id = path.name[:2]
    return (
        str(relative_path) in text
        or f"{relative_path.parent}/ (" in text
        or f"{sample_id}." in text
    )


@pytest.mark.slow
@settings(max_examples=40)
@given(st.data())
@pytest.mark.parametrize("format_name", WRITERS)
def test_after_a_file_changes_labels_stay_right_or_the_change_is_named(
    tmp_path_factory, format_name, data
):
    root = write_export(tmp_path_factory.mktemp("mutated"), format_name)
    changed_paths = mutate_files(root, data)
    try:
        info = read_dataset_info(root)
    except UserError as error:
        assert any(is_mentioned(path, root, str(error)) for path in changed_paths)
        return
    messages = " ".join([*info.warnings, *info.description])
    # A file for several images is missed through them.
    is_shared_file = any(
        not path.stem[1:2].isdigit() and not path.exists() for path in changed_paths
    )
    is_named = (is_shared_file and "images have no labels" in messages) or any(
        is_mentioned(path, root, messages) for path in changed_paths
    )
    # Nothing records how many object masks an image had.
    if format_name == "object_masks" and any("-" in path.name for path in changed_paths):
        return
    actual = {
        (split, Path(record["file_name"]).name): read_labels(record)
        for split, records in info.records.items()
        for record in records
    }
    expected = {(split, f"a{n}.png"): make_labels(n) for split, x in SPLITS.items() for n in x}
    is_unchanged = actual.keys() == expected.keys() and all(
        (actual[k] == expected[k]).all() for k in actual
    )
    was_all_deleted = (
        not changed_paths[-1].exists() and "no validation split" in messages
        if changed_paths
        else False
    )
    assert is_unchanged or is_named or was_all_deleted


@settings(max_examples=15)
@given(st.data())
@pytest.mark.parametrize("format_name", ["coco", "labelme", "supervisely", "vector", "via"])
def test_after_an_annotation_changes_labels_stay_right_or_its_file_is_named(
    tmp_path_factory, format_name, data
):
    root = write_export(tmp_path_factory.mktemp("mutated"), format_name)
    path = data.draw(st.sampled_from(sorted(root.rglob("*json"))))
    content = json.loads(path.read_text())
    container = next(iter(content.values())) if format_name == "via" else content
    (annotations,) = (
        container[x]
        for x in ("annotations", "shapes", "objects", "features", "regions")
        if x in container
    )
    annotation = data.draw(st.sampled_from(annotations))
    key = data.draw(st.sampled_from(sorted(annotation)))
    replacement = data.draw(
        st.sampled_from([None, [], [[float("nan")] * 6], {"x": 1}, "duplicate"])
    )
    if replacement == "duplicate":
        annotations.append(annotation)
    else:
        annotation[key] = replacement
    write_file(path, content)
    try:
        info = read_dataset_info(root)
    except UserError as error:
        assert path.name in str(error) and "Error" not in str(error)
        return
    if path.name not in " ".join(info.warnings):
        np.testing.assert_equal(read_dataset_labels(root), (NAMES, make_expected_labels()))


@pytest.mark.parametrize("format_name", WRITERS)
@pytest.mark.parametrize("directory_name", ["train_extra", "new/batch 2"])
def test_further_labeled_data_is_used_or_stops_with_both_choices(
    tmp_path, format_name, directory_name
):
    root = write_export(tmp_path, format_name)
    write_batch(root / directory_name, format_name, [7])
    with pytest.raises(UserError, match=f"{directory_name}/.*labeled data") as error:
        read_dataset_labels(root)
    for manifest, image_count in zip(extract_manifests(error.value), (4, 3), strict=True):
        write_file(root / "afa_dataset.yaml", manifest)
        assert len(read_dataset_labels(root)[1]["train"]) == image_count


@pytest.mark.parametrize("format_name", WRITERS)
def test_few_labeled_images_among_many_are_read_with_a_warning(tmp_path, format_name):
    root = write_export(tmp_path, format_name)
    for index in range(20):
        save_image(root / f"train/images/b{index}.png", make_image(index))
    np.testing.assert_equal(read_dataset_labels(root), (NAMES, make_expected_labels()))
    (warning,) = read_dataset_info(root).warnings
    assert warning.startswith("20 images have no ")


@pytest.mark.parametrize("format_name", WRITERS)
def test_split_lists_apply_to_every_format(tmp_path, format_name):
    root = write_export(tmp_path, format_name, {".": range(5)})
    write_file(
        root / "train.txt", "a0\n./images/a1.png\r\n\nC:\\old\\images\\A2.PNG masks/a2.png\n"
    )
    write_file(root / "val.txt", "a3\na4")
    np.testing.assert_equal(read_dataset_labels(root), (NAMES, make_expected_labels()))
    write_file(root / "val.txt", "a3\na4\na9")
    with pytest.raises(UserError, match=r"val\.txt, line 3: there is no image 'a9'"):
        read_dataset_labels(root)
    write_file(root / "val.txt", "a3")
    with pytest.raises(UserError, match=r"1 labeled images are in no split list.*a4") as error:
        read_dataset_labels(root)
    write_file(root / "afa_dataset.yaml", extract_manifests(error.value)[0])
    assert len(read_dataset_labels(root)[1]["val"]) == 1


def test_annotations_beside_masks_are_skipped_only_if_they_agree(tmp_path):
    root = write_export(tmp_path, "masks")
    for split, indices in SPLITS.items():
        write_labelme(root / split, indices)
    np.testing.assert_equal(read_dataset_labels(root), (NAMES, make_expected_labels()))
    for path in root.rglob("*.json"):
        write_file(path, {"shapes": json.loads(path.read_text())["shapes"][:1]})
    with pytest.raises(UserError, match="two different sets of labels"):
        read_dataset_labels(root)


def test_a_lost_sample_fails_the_assertion(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "divide_sample", lambda x: [] if "a1" in x.image_path else [x])
    with pytest.raises(AssertionError, match=r"Neither used nor skipped.*a1"):
        read_dataset_info(write_export(tmp_path / "a", "masks"))
    monkeypatch.setattr(loading, "divide_sample", lambda x: [replace(x, annotation_indices=[])])
    with pytest.raises(AssertionError, match="0 of 6 annotations"):
        read_dataset_info(write_export(tmp_path / "b", "coco"))


def test_own_outputs_are_passed_over_and_unedited_predictions_are_named(
    shapes_dataset, converged_run_directory, tmp_path, caplog
):
    root = shutil.copytree(shapes_dataset, tmp_path / "data")
    shutil.copytree(converged_run_directory, root / "run")
    new_images = shutil.copytree(root / "val/images", tmp_path / "new")
    also = [x for name in ("own", "labelme", "coco", "geojson") for x in ("--also", name)]
    run_cli("predict", new_images, "--weights", root / "run", "--output", root / "results", *also)
    assert read_dataset_info(root).warnings == []
    np.testing.assert_equal(read_dataset_labels(root), read_dataset_labels(shapes_dataset))

    edited_path = root / "results/labelme/000.json"
    content = json.loads(edited_path.read_text())
    write_file(edited_path, content | {"shapes": content["shapes"][:-1]})
    with pytest.raises(UserError, match=r"results/labelme/ \(1 \.json\).*labeled data") as error:
        read_dataset_info(root)
    write_file(root / "afa_dataset.yaml", extract_manifests(error.value)[0])
    (warning,) = read_dataset_info(root).warnings
    assert (
        "2 of the 9 train images are unedited predictions" in warning and "000.json" not in warning
    )

    shutil.rmtree(root / "val/masks")
    shutil.copytree(root / "results/own", root / "val/masks")
    assert afa_d2.evaluate(root / "run", root)["pACC"] == 100
    assert "3 of the 3 afa_folder_val images are unedited predictions" in caplog.text
