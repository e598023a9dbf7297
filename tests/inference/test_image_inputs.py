"""No-data, units, TIFF encodings and argument types, through each prediction interface."""

import numpy as np
import pytest
import rasterio
import torch
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model
from PIL import Image

import afa_d2
from afa_d2.data import read_image
from afa_d2.data.label_space import build_unnamed_label_space
from afa_d2.data.readers.images import convert_to_image, open_windowed
from afa_d2.data.readers.rasters import Raster
from afa_d2.data.readers.units import check_units

from ..helpers import (
    build_tiny_config,
    build_tiny_model,
    make_random_image,
    run_cli,
    save_model,
    write_geotiff,
)

RANGES = [[500, 10_000], [600, 8000], [700, 12_000]]
SIZE = (64, 64)

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


def build_predictor(*opts):
    model = build_tiny_model(*opts)
    label_space = build_unnamed_label_space(model.network.sem_seg_head.num_classes)
    return afa_d2.Predictor(build_tiny_config(*opts), model, label_space)


def generate_bands():
    return make_random_image(np.random.default_rng(0), SIZE).astype(np.uint16) * 40 + 300


def write_tiff(path, pixels, **options):
    height, width, count = pixels.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, count, dtype=pixels.dtype, **options
    ) as file:
        file.write(pixels.transpose(2, 0, 1))
    return path


@pytest.fixture(scope="module")
def rgb_predictor():
    return build_predictor()


@pytest.fixture(scope="module")
def band_predictor():
    """A predictor for bands in `RANGES`, with the weights of an RGB model."""
    cfg = build_tiny_config("INPUT.RANGES", RANGES)
    model = build_model(cfg)
    model.load_state_dict(build_tiny_model().state_dict())
    return afa_d2.Predictor(
        cfg, model.eval(), build_unnamed_label_space(cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES)
    )


def assert_no_data(result, is_missing):
    np.testing.assert_array_equal(result.has_data, ~is_missing)
    np.testing.assert_array_equal(result.labels == 255, is_missing)
    np.testing.assert_array_equal(result.confidence == 0, is_missing)
    assert sum(result.areas().values()) == (~is_missing).sum()
    assert min(polygon.exterior[:, 1].min() for polygon in result.polygons()) == 20


def create_top_mask():
    is_missing = np.zeros(SIZE, bool)
    is_missing[:20] = True
    return is_missing


def test_no_data_in_bands_gets_no_class(band_predictor, tmp_path):
    pixels = generate_bands()
    is_missing = create_top_mask()
    pixels[is_missing] = 65535
    pixels[40, 40, 0] = 65535  # the other bands still have data
    masked = np.ma.masked_equal(pixels, 65535)
    path = write_geotiff(tmp_path / "a.tif", pixels, 65535)
    results = band_predictor([path, masked, masked.astype(np.float32).filled(np.nan)])
    for result in [*results, band_predictor(path)]:
        assert_no_data(result, is_missing)
        np.testing.assert_allclose(result.confidence, results[0].confidence, atol=1e-3)


def test_no_data_in_rgb_images_gets_no_class(rgb_predictor, tmp_path):
    pixels = make_random_image(np.random.default_rng(0), SIZE).clip(0, 254)
    is_missing = create_top_mask()
    pixels[is_missing] = 255
    tagged = write_geotiff(tmp_path / "tagged.tif", pixels, 255)
    rgba = np.dstack([pixels, np.uint8(255) * ~is_missing])
    transparent = write_geotiff(tmp_path / "transparent.tif", rgba)
    with_mask = write_geotiff(tmp_path / "mask.tif", pixels)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), rasterio.open(with_mask, "r+") as file:
        file.write_mask(~is_missing)
    sources = [tagged, transparent, with_mask, Image.open(tagged), Image.open(transparent)]
    for result in rgb_predictor([*sources, np.ma.masked_equal(pixels, 255)]):
        assert_no_data(result, is_missing)
        assert (result.overlay()[is_missing] == 255).all()


@pytest.mark.slow
def test_cli_and_onnx_preserve_no_data_of_non_georeferenced_tiff(band_predictor, tmp_path):
    pixels = generate_bands()
    is_missing = create_top_mask()
    pixels[is_missing] = 0
    path = write_tiff(tmp_path / "a.tif", pixels, nodata=0)
    cfg = build_tiny_config("INPUT.RANGES", RANGES, "TEST.SCALES", [1.0], "TEST.FLIP", False)
    weights = save_model(
        tmp_path / "model.pth", band_predictor.model, cfg, band_predictor.label_space
    )
    output_directory = tmp_path / "output"
    options = ["--weights", weights, "--output", output_directory, "--confidence", "--attention"]
    run_cli("predict", path, *options)
    labels = np.asarray(Image.open(output_directory / "a.png"))
    confidence = np.asarray(Image.open(output_directory / "confidence/a.png"))
    np.testing.assert_array_equal(labels == 255, is_missing)
    np.testing.assert_array_equal(confidence == 0, is_missing)

    exported = afa_d2.load(afa_d2.export(afa_d2.load(weights), tmp_path / "model.onnx"))
    assert_no_data(exported(path), is_missing)
    with pytest.raises(afa_d2.UserError, match="those units"):
        exported(pixels / 65535)


def test_no_data_has_no_boundary():
    result = afa_d2.Result(
        np.zeros((*SIZE, 3), np.uint8),
        np.ones(SIZE, np.uint8),
        build_unnamed_label_space(2),
        np.ones(SIZE),
    )
    result.mark_no_data(create_top_mask())
    assert_no_data(result, create_top_mask())
    np.testing.assert_array_equal(result.boundary, ~create_top_mask())


def test_fourth_band_is_not_a_mask_for_a_four_band_model(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", np.full((*SIZE, 4), [9, 9, 9, 0], np.uint8))
    assert Raster(path).has_alpha
    assert not np.ma.is_masked(convert_to_image(path, [[0, 255]] * 4))


def test_results_do_not_alias_a_reused_buffer(rgb_predictor):
    frames = [make_random_image(np.random.default_rng(seed), SIZE) for seed in range(2)]
    buffer = np.empty_like(frames[0])

    def generate_frames():
        for frame in frames:
            buffer[:] = frame
            yield buffer

    results = rgb_predictor(generate_frames())
    buffer[:] = 0
    for result, expected in zip(results, rgb_predictor(frames), strict=True):
        np.testing.assert_array_equal(result.overlay(), expected.overlay())


@pytest.mark.parametrize("channel_order", ["RGB", "BGR"])
def test_default_predictor_agrees_with_load_on_bands(band_predictor, channel_order, tmp_path):
    cfg = build_tiny_config("INPUT.RANGES", RANGES, "INPUT.FORMAT", channel_order)
    weights = save_model(
        tmp_path / "model.pth", band_predictor.model, cfg, band_predictor.label_space
    )
    loaded = afa_d2.load(weights, ["MODEL.DEVICE", "cpu"])
    predictor = DefaultPredictor(loaded.cfg)
    pixels = generate_bands().astype(np.float32)
    pixels[:5] = np.nan
    actual = predictor(pixels[..., ::-1])["sem_seg"]
    torch.testing.assert_close(
        actual, loaded.predict_upsampled_logits(pixels[None])[0], atol=1e-3, rtol=1e-3
    )
    with pytest.raises(afa_d2.UserError, match=r"INPUT\.RANGES"):
        predictor(pixels / 65535)
    with pytest.raises(afa_d2.UserError, match=r"takes \(3, H, W\)"):
        predictor(pixels[..., :1])


@pytest.mark.parametrize("factor", [257, 1 / 255])
def test_rgb_model_rejects_floats_in_other_units(rgb_predictor, factor):
    image = torch.linspace(0, 255, 3 * 64 * 64).view(3, *SIZE) * factor
    with pytest.raises(afa_d2.UserError, match="trained on 0 to 255"):
        rgb_predictor.model([{"image": image}])


def test_each_reader_rejects_other_units(band_predictor, tmp_path):
    pixels = generate_bands() / np.float32(65535)
    path = write_geotiff(tmp_path / "a.tif", pixels)
    for read in (
        lambda: band_predictor(pixels),
        lambda: band_predictor(path),
        lambda: read_image(path, RANGES),
        lambda: open_windowed(Raster(path), RANGES),
    ):
        with pytest.raises(afa_d2.UserError, match="trained on 500 to 10000"):
            read()


@pytest.mark.parametrize(
    "values, expected_range",
    [
        ((0, 1), (500, 10_000)),
        ((0, 1), (0, 10_000)),
        ((-3, 3), (500, 10_000)),
        ((0, 10_000), (0, 1)),
        ((0, 255), (0, 1)),
        ((10, 30), (280, 310)),
    ],
)
def test_other_units_are_rejected_despite_a_fill_value(values, expected_range):
    pixels = np.random.default_rng(0).uniform(*values, (*SIZE, 1))
    pixels[:40] = -9999
    with pytest.raises(afa_d2.UserError, match="those units"):
        check_units(pixels, [expected_range], "a.tif")


@pytest.mark.parametrize(
    "low, high, is_logged",
    [(0, 0, False), (65535, 65535, False), (0, 3, True), (100, 400, True), (11_000, 15_000, True)],
)
def test_empty_dark_and_saturated_tiles_are_accepted(low, high, is_logged, monkeypatch):
    warnings = []
    monkeypatch.setattr("afa_d2.data.readers.units.logger.warning", lambda *x: warnings.append(x))
    pixels = np.random.default_rng(0).integers(low, high + 1, (*SIZE, 1)).astype(np.float32)
    np.testing.assert_array_equal(convert_to_image(pixels, RANGES[:1]), pixels)
    assert bool(warnings) == is_logged


@pytest.mark.parametrize("nodata", [None, 1])
@pytest.mark.parametrize("bit_depth", [1, 2, 4, 8])
@pytest.mark.parametrize("photometric", ["MINISWHITE", "MINISBLACK", "PALETTE"])
def test_tiff_decodes_identically_by_path_and_through_pillow(
    photometric, bit_depth, nodata, tmp_path
):
    samples = np.random.default_rng(0).integers(2**bit_depth, size=(*SIZE, 1), dtype=np.uint8)
    options = {"photometric": photometric, "nbits": bit_depth, "nodata": nodata}
    path = write_tiff(tmp_path / "a.tif", samples, **options)
    expected = np.asarray(Image.open(path).convert("RGB"))
    np.testing.assert_array_equal(read_image(path), expected)
    for source in (path, Image.open(path)):
        actual = convert_to_image(source)
        np.testing.assert_array_equal(np.asarray(actual), expected)
        np.testing.assert_array_equal(np.ma.getmaskarray(actual)[..., :1], samples == nodata)


@pytest.mark.parametrize("mode, orientation", [("CMYK", 1), ("RGB", 6), ("L", 3)])
def test_cmyk_and_rotated_tiffs_decode_identically_by_path_and_through_pillow(
    mode, orientation, tmp_path
):
    image = Image.fromarray(make_random_image(np.random.default_rng(0), (20, 30)))
    path = tmp_path / "a.tif"
    image.convert(mode).save(path, tiffinfo={274: orientation}, compression="tiff_lzw")
    expected = np.rot90(image.convert(mode).convert("RGB"), {1: 0, 6: -1, 3: 2}[orientation])
    for source in (path, Image.open(path)):
        np.testing.assert_array_equal(convert_to_image(source), expected)


@pytest.mark.parametrize(
    "band_count, dtype, ranges, message",
    [
        (200, "uint16", [], "200 bands of 16 bits"),
        (200, "uint16", RANGES, "takes 3 bands"),
        (3, "float32", [], "3 bands of 32 bits"),
        (3, "uint8", RANGES, "is uint8"),
        (200, "uint16", [[0, 9]] * 200, "over the limit"),
    ],
)
def test_header_is_checked_before_any_pixel_is_read(
    band_count, dtype, ranges, message, tmp_path, monkeypatch
):
    path = tmp_path / "a.tif"
    options = {"dtype": dtype, "tiled": True, "sparse_ok": True}
    rasterio.open(path, "w", "GTiff", 12_000, 12_000, band_count, **options).close()
    monkeypatch.setattr(Raster, "read", lambda *_: pytest.fail("pixels were read"))
    for read in (convert_to_image, read_image):
        with pytest.raises(afa_d2.UserError, match=message):
            read(path, ranges)


@pytest.mark.parametrize(
    "argument",
    [
        None,
        3,
        b"\x89PNG" * 999,
        {"image": 1},
        object(),
        np.full((4, 4, 3), "a"),
        torch.ones(3, 4, 4),
    ],
    ids=lambda argument: type(argument).__name__,
)
def test_error_names_an_unsupported_argument_type(rgb_predictor, band_predictor, argument):
    for predictor in (rgb_predictor, band_predictor):
        with pytest.raises(afa_d2.UserError, match=r"array, not .{1,80}$"):
            predictor(argument)
