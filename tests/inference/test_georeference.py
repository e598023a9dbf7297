"""Outputs preserve a georeference that consists of GCPs or RPCs."""

import json

import numpy as np
import pytest
import rasterio
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.rpc import RPC

from afa_d2 import UserError
from afa_d2.data.label_space import build_label_space
from afa_d2.inference.georeference import read_georeference
from afa_d2.inference.vectorization import build_geojson_features
from afa_d2.tools.demo import draw_scene

from ..helpers import run_cli

SIZE = 64


def build_polynomial(*coefficients):
    return [*coefficients, *[0] * (20 - len(coefficients))]


def get_coordinates(column, row):
    return 8 + column / 3200, 47 - row / 3200


CORNERS = [(0, 0), (SIZE, 0), (0, SIZE), (SIZE, SIZE)]
GCPS = [GroundControlPoint(row, column, *get_coordinates(column, row)) for column, row in CORNERS]
# The same mapping at a height of 500 m. RPCs count from the first pixel's centre.
RPCS = RPC(
    height_off=500,
    height_scale=100,
    long_off=8.01,
    long_scale=0.01,
    lat_off=46.99,
    lat_scale=0.01,
    samp_off=31.5,
    samp_scale=32,
    line_off=31.5,
    line_scale=32,
    samp_num_coeff=build_polynomial(0, 1, 0, 0.1),
    samp_den_coeff=build_polynomial(1),
    line_num_coeff=build_polynomial(0, 0, -1),
    line_den_coeff=build_polynomial(1),
)
GEOREFERENCES = {"gcps": {"gcps": GCPS, "crs": "EPSG:4326"}, "rpcs": {"rpcs": RPCS}}


def write_tiff(path, **georeference):
    pixels = draw_scene(np.random.default_rng(0), SIZE)[0].transpose(2, 0, 1)
    with rasterio.open(path, "w", "GTiff", SIZE, SIZE, 3, dtype="uint8", **georeference) as file:
        file.write(pixels)
    return path


def polygonize_image(path):
    labels = np.ones((SIZE, SIZE), np.uint8)
    label_space = build_label_space(["background", "field"])
    (feature,) = build_geojson_features(labels, label_space, read_georeference(path))
    return np.array(feature["geometry"]["coordinates"][0])


@pytest.mark.parametrize("kind", GEOREFERENCES)
def test_rasters_and_geojson_keep_the_georeference(converged_run_directory, tmp_path, kind):
    source = write_tiff(tmp_path / "a.tif", **GEOREFERENCES[kind])
    output = tmp_path / "out"
    options = ["--confidence", "--also", "own", "--also", "geojson", "--output", output]
    run_cli("predict", "--weights", converged_run_directory / "model_final.pth", source, *options)
    for name in ("a.tif", "confidence/a.tif", "own/a.tif"):
        with rasterio.open(output / name) as result, rasterio.open(source) as original:
            assert result.rpcs == original.rpcs and result.gcps[1] == original.gcps[1]
            assert [x.asdict() for x in result.gcps[0]] == [x.asdict() for x in original.gcps[0]]
    features = json.loads((output / "geojson/a.geojson").read_text())["features"]
    points = np.vstack([feature["geometry"]["coordinates"][0] for feature in features])
    np.testing.assert_allclose(points - (8.01, 46.99), 0, atol=0.01001)


@pytest.mark.parametrize("kind", GEOREFERENCES)
def test_polygon_vertices_are_the_pixel_corners(tmp_path, kind):
    ring = polygonize_image(write_tiff(tmp_path / "a.tif", **GEOREFERENCES[kind]))
    border = [(0, 0), (0, 32), (0, 64), (32, 64), (64, 64), (64, 32), (64, 0), (32, 0), (0, 0)]
    np.testing.assert_allclose(ring, [get_coordinates(*pixel) for pixel in border], 0, 1e-6)


def test_projected_gcps_give_longitude_and_latitude(tmp_path):
    gcps = [GroundControlPoint(row, column, 500_000 + column, -row) for column, row in CORNERS]
    ring = polygonize_image(write_tiff(tmp_path / "a.tif", gcps=gcps, crs="EPSG:32632"))
    np.testing.assert_allclose(ring[0], (9, 0), atol=1e-7)


def test_gcps_without_a_crs_are_copied(tmp_path):
    georeference = read_georeference(write_tiff(tmp_path / "a.tif", gcps=GCPS, crs=CRS()))
    copy = write_tiff(tmp_path / "b.tif", **georeference.get_creation_options())
    np.testing.assert_allclose(polygonize_image(copy)[0], (8, 47))


def test_single_gcp_raises_user_error(tmp_path):
    with pytest.raises(UserError, match="GCPs or RPCs"):
        polygonize_image(write_tiff(tmp_path / "a.tif", gcps=GCPS[:1], crs="EPSG:4326"))
