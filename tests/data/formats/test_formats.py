"""What each format states about its data."""

import json
import shutil

import numpy as np
import pyogrio.raw
import pytest
import rasterio
import shapely
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from afa_d2 import UserError
from afa_d2.data import read_instance_ids, read_labels, read_record_image
from afa_d2.data.formats import splits
from afa_d2.data.readers import geometry
from afa_d2.data.readers.labels import open_labels
from afa_d2.data.readers.rasterization import Annotations, Shape, rasterize_object_ids
from afa_d2.engine.plan import make_plan
from afa_d2.inference.vectorization import build_labelme_shapes

from ...helpers import read_dataset_info, read_dataset_labels, save_image, write_geotiff
from .exports import (
    HEIGHT,
    NAMES,
    SPLITS,
    WIDTH,
    WRITERS,
    list_polygons,
    make_expected_labels,
    make_image,
    make_labels,
    write_batch,
    write_export,
    write_file,
)

COORDINATE = st.floats(-20, 70)


@pytest.mark.parametrize("format_name", sorted(WRITERS.keys() - {"masks"}))
def test_objects_keep_their_identity(tmp_path, format_name):
    record = read_dataset_info(write_export(tmp_path, format_name)).records["train"][1]
    ids, labels = read_instance_ids(record), make_labels(1)
    assert len(set(zip(ids.flat, labels.flat, strict=True))) == len(np.unique(ids)) == 3
    assert ((ids == 0) == (labels == 0)).all()


def test_instance_masks_give_one_class_and_their_ids(tmp_path):
    write_batch(tmp_path, "masks", [0])
    ids = np.uint16([0, 255, 65535])[make_labels(0)]
    save_image(tmp_path / "masks/a0.png", ids)
    manifest = "format: instance_masks\nsplits: {train: {images: images, labels: masks}}"
    write_file(tmp_path / "afa_dataset.yaml", f"{manifest}\nclasses: [background, cell]")
    np.testing.assert_equal(
        read_dataset_labels(tmp_path), (["background", "cell"], {"train": [ids > 0]})
    )
    np.testing.assert_equal(read_instance_ids(read_dataset_info(tmp_path).records["train"][0]), ids)


@pytest.mark.parametrize(
    "entries",
    [
        "train: ../first/images\nval: ../second/images\ntest: ../test/images",
        "path: /home/someone/datasets/plants\ntrain: first/images\nval: second/images",
        "train: C:\\data\\first\\images\nval: [second]",
        "train: first.txt\nval: second.txt",
    ],
)
def test_data_yaml_decides_the_splits(tmp_path, entries):
    directories = dict(zip(("first", "second"), SPLITS.values(), strict=True))
    write_export(tmp_path, "yolo", directories)
    write_file(tmp_path / "data.yaml", f"{entries}\nnames: [leaf, stem]")
    for name, indices in directories.items():
        write_file(
            tmp_path / f"{name}.txt", "\n".join(f"./{name}/images/a{n}.png" for n in indices)
        )
    np.testing.assert_equal(read_dataset_labels(tmp_path), (NAMES, make_expected_labels()))


def test_validation_images_that_are_also_listed_for_training_are_not_trained_on(tmp_path):
    write_export(tmp_path, "yolo", {".": range(5)})
    write_file(tmp_path / "data.yaml", "train: images\nval: held_out.txt\nnames: [leaf, stem]")
    write_file(tmp_path / "held_out.txt", "images/a3.png\nimages/a4.png")
    np.testing.assert_equal(read_dataset_labels(tmp_path), (NAMES, make_expected_labels()))


@given(
    st.lists(
        st.lists(st.tuples(COORDINATE, COORDINATE), min_size=3, max_size=8), min_size=1, max_size=3
    )
)
def test_coco_polygons_match_pycocotools_in_any_window(rings):
    rings = [np.ravel(ring) for ring in rings]
    encoded = coco_mask.merge(coco_mask.frPyObjects([x.tolist() for x in rings], HEIGHT, WIDTH))
    expected = coco_mask.decode(encoded)
    annotations = Annotations("", [Shape("leaf", geometry.CocoPolygons(rings), 1)])
    np.testing.assert_equal(rasterize_object_ids(annotations, (HEIGHT, WIDTH)), expected)
    window = rasterize_object_ids(annotations, (HEIGHT, WIDTH), (7, 30, 11, 48))
    np.testing.assert_equal(window, expected[7:30, 11:])


def test_drawing_cost_follows_the_objects_area(monkeypatch):
    drawn_boxes = []

    def draw_and_record(shape, box, draw=geometry.RunLengths.draw):
        drawn_boxes.append(box)
        return draw(shape, box)

    monkeypatch.setattr(geometry.RunLengths, "draw", draw_and_record)
    squares = [np.array([x, x, x + 9, x, x + 9, x + 9, x, x + 9], float) for x in (10, 3000)]
    shapes = [Shape("leaf", geometry.CocoPolygons([square]), 1) for square in squares]
    assert rasterize_object_ids(Annotations("", shapes), (4000, 4000), (0, 256, 0, 256)).sum() == 81
    assert drawn_boxes == [(10, 19, 10, 19)]


def write_map_layer(path, image_path, index):
    """Write sample ``index``'s polygons in the coordinates of a GeoTIFF."""
    with rasterio.open(image_path) as image:
        names, rings = zip(*list_polygons(index, margin=1), strict=True)
        polygons = [shapely.Polygon([image.transform @ tuple(x) for x in ring]) for ring in rings]
        path.parent.mkdir(parents=True, exist_ok=True)
        columns = [np.array(names, object)]
        pyogrio.raw.write(
            path,
            shapely.to_wkb(polygons),
            columns,
            ["class"],
            geometry_type="Polygon",
            crs=str(image.crs),
        )


@pytest.mark.parametrize("suffix", [".geojson", ".gpkg", ".shp"])
def test_vector_layers_are_read_on_the_rasters_grid(tmp_path, suffix):
    for split, indices in SPLITS.items():
        for index in indices:
            image_path = write_geotiff(tmp_path / f"{split}/images/a{index}.tif", make_image(index))
            write_map_layer(tmp_path / f"{split}/labels/a{index}{suffix}", image_path, index)
    np.testing.assert_equal(read_dataset_labels(tmp_path), (NAMES, make_expected_labels()))
    assert read_dataset_info(tmp_path).skipped == {}


def test_large_raster_with_one_vector_layer_is_read_by_window(tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "_MAX_UNDIVIDED_PIXELS", 1000)
    monkeypatch.setattr(splits, "_WINDOW_SIZE", 24)
    image_path = write_geotiff(tmp_path / "orthomosaic.tif", make_image(0))
    write_map_layer(tmp_path / "survey.geojson", image_path, 0)
    records = [x for each in read_dataset_info(tmp_path).records.values() for x in each]
    assert len(records) == 4
    for record in records:
        top, bottom, left, right = record["box"]
        expected = make_labels(0)[top:bottom, left:right]
        np.testing.assert_equal(read_labels(record), expected)
        np.testing.assert_equal(open_labels(record)[3:9, 5:20], expected[3:9, 5:20])


@pytest.mark.parametrize("crs_name", ["crs.wkt", "EPSG:999999"])
def test_crs_is_never_opened_as_a_path(tmp_path, crs_name):
    image_path = write_geotiff(tmp_path / "images/a.tif", make_image(0))
    write_map_layer(path := tmp_path / "labels/a.geojson", image_path, 0)
    write_file(path, json.loads(path.read_text()) | {"crs": {"properties": {"name": crs_name}}})
    with pytest.raises(UserError, match=r"a\.geojson cannot be transformed"):
        read_dataset_labels(tmp_path)


def test_mask_on_another_grid_raises(tmp_path):
    write_geotiff(tmp_path / "images/a.tif", make_image(0))
    mask_path = write_geotiff(tmp_path / "masks/a.tif", np.minimum(make_labels(0), 1)[..., None])
    assert len(read_dataset_labels(tmp_path)[1]["train"]) == 1
    with rasterio.open(mask_path, "r+") as mask:
        mask.transform @= rasterio.Affine.translation(5, 0)
    with pytest.raises(UserError, match=r"georeferenced 5\.0 pixels away"):
        read_dataset_labels(tmp_path)


def test_each_page_of_a_tiff_stack_is_a_sample(tmp_path):
    write_export(tmp_path, "masks", {})
    for name, make_page in (("images", lambda n: make_image(n)[..., 0]), ("masks", make_labels)):
        (tmp_path / name).mkdir()
        pages = np.stack([make_page(index) for index in range(5)])
        tifffile.imwrite(tmp_path / name / "stack.tif", pages, photometric="minisblack")
    records = [x for each in read_dataset_info(tmp_path).records.values() for x in each]
    assert sorted(record["page"] for record in records) == [0, 1, 2, 3, 4]
    for record in records:
        np.testing.assert_equal(read_labels(record), make_labels(record["page"]))
        np.testing.assert_equal(
            read_record_image(record)[..., 0], make_image(record["page"])[..., 0]
        )


def test_image_in_other_units_does_not_set_the_band_range(tmp_path):
    for index in range(4):
        pixels = make_image(index)[..., :1].astype(np.float32) * (1 if index == 2 else 1 / 255)
        write_geotiff(tmp_path / f"train/images/a{index}.tif", pixels)
        save_image(tmp_path / f"train/masks/a{index}.png", make_labels(index) > 0)
    shutil.copytree(tmp_path / "train", tmp_path / "val")
    info = read_dataset_info(tmp_path)
    assert info.ranges[0][1] <= 1 and "a2.tif has values far outside" in info.warnings[0]


def write_scribbles(root, background_points):
    for index in range(4):
        save_image(root / f"a{index}.png", np.tile(make_image(index), (4, 4, 1)))
        shapes = [
            {"label": "nucleus", "shape_type": "rectangle", "points": [[10, 10], [29, 29]]},
            {"label": "background", "shape_type": "rectangle", "points": background_points},
        ]
        write_file(root / f"a{index}.json", {"shapes": shapes})
    return read_dataset_info(root)


def test_pixels_outside_scribbles_are_ignored_and_do_not_set_the_resolution(tmp_path):
    info = write_scribbles(tmp_path, [[50, 50], [59, 51]])
    for labels in map(read_labels, info.records["train"] + info.records["val"]):
        assert np.bincount(labels.ravel())[[0, 1, 255]].tolist() == [20, 400, labels.size - 420]
    assert info.counts["train"][0, :3].tolist() == [20, 400, 160 * 192 - 420]
    cfg = make_plan(None, ["DATASETS.FOLDER", tmp_path, "MODEL.DEVICE", "cpu"]).cfg
    assert (cfg.INPUT.MIN_SIZE_TEST, cfg.TEST.SCALES, cfg.MODEL.LOSS.RMI) == (0, [1.0], 0)


def test_background_that_is_drawn_as_a_hole_is_no_scribble(tmp_path):
    labels = read_labels(write_scribbles(tmp_path, [[15, 15], [19, 19]]).records["train"][0])
    assert np.bincount(labels.ravel()).tolist() == [labels.size - 375, 375]
    write_file(
        tmp_path / "afa_dataset.yaml",
        "format: labelme\nsplits: {train: {labels: .}}\nunlabelled_pixels: ignore",
    )
    assert (read_dataset_labels(tmp_path)[1]["train"][0] == 0).sum() == 25


def test_simplified_outlines_have_fewer_vertices_within_the_tolerance(tmp_path):
    rows, columns = np.ogrid[:200, :200]
    radii = np.hypot(rows - 100, columns - 100)
    label_space = write_scribbles(tmp_path, [[15, 15], [19, 19]]).label_space
    exact, simplified = (
        np.array(build_labelme_shapes(np.uint8(radii < 80), label_space, x)[0]["points"])
        for x in (0, 2)
    )
    assert len(simplified) < len(exact) / 8
    assert shapely.Polygon(exact).hausdorff_distance(shapely.Polygon(simplified)) <= 2
