"""Predictions that are exported as annotations are read back unchanged as training data."""

import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO

import afa_d2
from afa_d2.data import get_label_space
from afa_d2.data.formats.class_list import format_class_list
from afa_d2.data.formats.registration import resolve_dataset_name
from afa_d2.data.label_space import build_label_space
from afa_d2.inference.vectorization import build_labelme_shapes

from ..helpers import (
    make_block_map,
    read_dataset_labels,
    read_labels_by_stem,
    run_cli,
    save_image,
    save_model,
    write_geotiff,
)


def predict_class_names(weights, image_directory):
    """Return the (H, W) class names of each image, by stem."""
    model = afa_d2.load(weights)
    class_names = np.array(model.class_names)
    return {path.stem: class_names[model(path).labels] for path in image_directory.iterdir()}


@pytest.mark.parametrize("kind", ["labelme", "coco", "geojson"])
@pytest.mark.parametrize("georeferenced", [False, True])
def test_annotations_round_trip(
    shapes_dataset, converged_run_directory, tmp_path, kind, georeferenced
):
    images = tmp_path / "data/images"
    weights = converged_run_directory / "model_final.pth"
    for path in (shapes_dataset / "val/images").iterdir():
        if georeferenced:
            write_geotiff(images / f"{path.stem}.tif", np.asarray(Image.open(path)))
        else:
            save_image(images / path.name, Image.open(path))
    run_cli("predict", images, "--weights", weights, "--output", tmp_path / "out", "--also", kind)
    expected = predict_class_names(weights, images)
    assert len(np.unique(list(expected.values()))) > 2
    if kind == "labelme":  # its files refer to their images by relative path
        np.testing.assert_equal(read_labels_by_stem(tmp_path / "out/labelme"), expected)
    if kind == "coco":
        coco = COCO(tmp_path / "out/coco/annotations.json")
        for annotation in coco.anns.values():
            stem = coco.imgs[annotation["image_id"]]["file_name"][:-4]
            class_name = coco.cats[annotation["category_id"]]["name"]
            assert (coco.annToMask(annotation) == (expected[stem] == class_name)).all()
    if kind == "geojson" and georeferenced:
        feature = json.loads((tmp_path / "out/geojson/000.geojson").read_text())["features"][0]
        assert feature["geometry"]["coordinates"][0][0] == pytest.approx([15, 36.14], abs=0.01)
    shutil.copytree(tmp_path / "out" / kind, tmp_path / "data/labels")
    np.testing.assert_equal(read_labels_by_stem(tmp_path / "data"), expected)


@given(st.integers(0, 999), st.integers(1, 3), st.sampled_from(["background", "soil"]))
def test_random_labels_round_trip_through_labelme(tmp_path_factory, seed, block_size, first_class):
    labels = make_block_map(
        np.random.default_rng(seed), [0, 0, 1, 1, 1, 2, 255], (20, 30), block_size
    )
    label_space = build_label_space([first_class, "a", "b"])
    root = tmp_path_factory.mktemp("labelme")
    polygons = build_labelme_shapes(labels.astype(np.uint8), label_space)
    (root / "a.json").write_text(json.dumps({"shapes": polygons}))
    (root / "classes.txt").write_text(format_class_list(label_space.names))
    save_image(root / "a.png", np.zeros((20, 30), np.uint8))
    np.testing.assert_equal(
        read_dataset_labels(root), (list(label_space.names), {"train": [labels]})
    )


def encode_with_palette(labels):
    mask = Image.fromarray(labels + np.uint8(5))
    mask.putpalette(range(60))
    return mask


# The values in classes.txt, the masks' suffix, and a function from labels to mask pixels.
ENCODINGS = {
    "grey": ([0, 80, 160, 255], ".png", lambda x: np.uint8([0, 80, 160, 255])[x]),
    "16-bit": ([0, 1000, 2000, 3000], ".png", lambda x: x * np.uint16(1000)),
    "negative": ([-1, 0, 1, 2], ".tif", lambda x: x.astype(np.int32) - 1),
    "palette": ([5, 6, 7, 8], ".png", encode_with_palette),
    "colour": (
        ["#000900", "#010900", "#020900", "#030900"],
        ".png",
        lambda x: np.dstack([x, 0 * x + 9, 0 * x]),
    ),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("georeferenced", [False, True])
def test_dataset_mask_values_round_trip(
    shapes_dataset, converged_run_directory, tmp_path, encoding, georeferenced
):
    data = shutil.copytree(shapes_dataset, tmp_path / "data")
    values, suffix, encode = ENCODINGS[encoding]
    model = afa_d2.load(converged_run_directory / "model_final.pth")
    lines = (f"{value} {name}" for value, name in zip(values, model.class_names, strict=True))
    (data / "classes.txt").write_text("\n".join(lines))
    for path in list(data.glob("*/masks/*")):
        labels = np.array(Image.open(path))
        path.unlink()
        save_image(path.with_suffix(suffix), encode(labels))
    images = data / "val/images"
    if georeferenced:
        for path in list(images.iterdir()):
            write_geotiff(path.with_suffix(".tif"), np.asarray(Image.open(path)))
            path.unlink()
    label_space = get_label_space(resolve_dataset_name(data))
    weights = save_model(tmp_path / "model.pth", model.model, model.cfg, label_space)
    run_cli("predict", images, "--weights", weights, "--output", tmp_path / "out", "--also", "own")
    for path in (tmp_path / "out/own").iterdir():
        (image,) = images.glob(f"{path.stem}.*")
        np.testing.assert_array_equal(Image.open(path), encode(model(image).labels))
    shutil.rmtree(data / "val/masks")
    shutil.copytree(tmp_path / "out/own", data / "val/masks")
    assert afa_d2.evaluate(weights, data)["pACC"] == 100
    run_cli(
        "score", "--dataset", data, "--predictions", tmp_path / "out", "--json", tmp_path / "s.json"
    )
    assert json.loads((tmp_path / "s.json").read_text())["pACC"] == 100


def test_also_own_requires_recorded_mask_values(shapes_dataset, converged_run_directory, tmp_path):
    checkpoint = torch.load(converged_run_directory / "model_final.pth")
    del checkpoint["class_pixels"]  # as in format 1
    weights = tmp_path / "model.pth"
    torch.save(checkpoint, weights)
    images = shapes_dataset / "val/images"
    with pytest.raises(SystemExit, match="does not record"):
        run_cli("predict", images, "--weights", weights, "--output", tmp_path, "--also", "own")


def test_image_and_raster_with_the_same_stem_replace_each_others_mask(
    shapes_dataset, converged_run_directory, tmp_path
):
    image = shapes_dataset / "val/images/000.png"
    raster = write_geotiff(tmp_path / "000.tif", np.asarray(Image.open(image)))
    for source, expected_name in ((raster, "000.tif"), (image, "000.png"), (raster, "000.tif")):
        run_cli(
            "predict",
            source,
            "--weights",
            converged_run_directory / "model_final.pth",
            "--output",
            tmp_path / "o",
        )
        assert [path.name for path in (tmp_path / "o").glob("000.*")] == [expected_name]
