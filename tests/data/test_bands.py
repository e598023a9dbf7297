"""Images of any depth and number of bands, and rasters that are read and written by window."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import rasterio
from PIL import Image

import afa_d2
from afa_d2.data import load_records, read_image
from afa_d2.data.dataset_mapper import TrainMapper
from afa_d2.data.formats import splits
from afa_d2.data.formats.registration import resolve_dataset_name
from afa_d2.data.readers.rasters import Raster

from ..helpers import TINY, build_tiny_config, limit_file_size, run_cli, write_geotiff

NODATA = -9999


def convert_to_bands(rgb):
    """Return five float bands, each with another scale and offset."""
    return np.float32(rgb[..., [0, 1, 2, 0, 1]] * [0.004, 40, -1, 3, 0.1] + [0, 500, 0, 0, -10])


@pytest.fixture(scope="module")
def multiband_dataset(shapes_dataset, tmp_path_factory):
    directory = shutil.copytree(shapes_dataset, tmp_path_factory.mktemp("bands") / "data")
    for path in directory.glob("*/images/*"):
        pixels = convert_to_bands(np.asarray(Image.open(path)))
        pixels[:3] = NODATA
        write_geotiff(path.with_suffix(".tif"), pixels, NODATA)
        path.unlink()
    return directory


@pytest.fixture(scope="module")
def weights(multiband_dataset, converged_run_directory):
    """Fine-tuned from an RGB model."""
    opts = [
        "MODEL.WEIGHTS",
        converged_run_directory / "model_final.pth",
        "MODEL.SEM_SEG_HEAD.CONVS_DIM",
        0,
    ]
    afa_d2.train(
        multiband_dataset,
        multiband_dataset.parent / "run",
        opts=[*TINY, *opts, "SOLVER.MAX_ITER", 40],
    )
    return multiband_dataset.parent / "run/model_best.pth"


def test_ranges_exclude_nodata_and_are_stored_in_checkpoint(multiband_dataset, weights):
    model = afa_d2.load(weights)
    pixels = np.stack(
        [Raster(path).read()[3:] for path in multiband_dataset.glob("train/images/*")]
    )
    low = pixels.min((0, 1, 2))
    high = pixels.max((0, 1, 2))
    assert np.abs((np.transpose(model.ranges) - [low, high]) / (high - low)).max() < 0.1
    assert afa_d2.evaluate(model, multiband_dataset)["mIoU"] > 40


def test_every_band_affects_output_and_band_count_is_checked(
    multiband_dataset, weights, shapes_dataset, converged_run_directory
):
    model = afa_d2.load(weights)
    path = multiband_dataset / "val/images/000.tif"
    image = read_image(path, model.ranges)
    for band in range(5):
        changed = image.copy()
        changed[..., band] = model.ranges[band][0]
        assert not model.predict_upsampled_logits(changed[None]).allclose(
            model.predict_upsampled_logits(image[None])
        )
    with pytest.raises(afa_d2.UserError, match=r"3 bands of 8 bits.*takes 5"):
        model(shapes_dataset / "val/images/000.png")
    with pytest.raises(afa_d2.UserError, match="5 bands of 32 bits"):
        afa_d2.load(converged_run_directory / "model_final.pth")(path)


@pytest.mark.slow
def test_resumed_run_keeps_ranges_when_data_changes(multiband_dataset, tmp_path):
    data = shutil.copytree(multiband_dataset, tmp_path / "data")
    initial_ranges = afa_d2.train(data, tmp_path / "run", opts=TINY).ranges
    write_geotiff(
        data / "train/images/000.tif", convert_to_bands(np.full((64, 64, 3), 999)), NODATA
    )
    afa_d2.train(data, tmp_path / "run", opts=[*TINY, "SOLVER.MAX_ITER", 3], resume=True)
    assert afa_d2.load(tmp_path / "run/model_final.pth").ranges == initial_ranges


@pytest.mark.slow
def test_exported_model_takes_unscaled_band_values(multiband_dataset, weights, tmp_path):
    model = afa_d2.load(weights)
    session = onnxruntime.InferenceSession(afa_d2.export(model, tmp_path / "model.onnx"))
    image = read_image(multiband_dataset / "val/images/000.tif", model.ranges)
    (actual,) = session.run(None, {"image": image})
    np.testing.assert_allclose(actual, model.predict_upsampled_logits(image[None])[0], atol=2e-3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["band_ranges"]) == model.ranges


@pytest.fixture
def get_max_read_pixels(monkeypatch):
    """A function that returns the largest pixel count of any full-resolution image read."""
    sizes = []
    read = Raster.read

    def read_and_record(self, box=None, size=None):
        pixels = read(self, box, size)
        if self.band_count > 1 and not size:
            sizes.append(pixels[..., 0].size)
        return pixels

    monkeypatch.setattr(Raster, "read", read_and_record)
    return lambda: max(sizes)


def test_geotiff_is_predicted_by_window_and_keeps_georeference(
    multiband_dataset, weights, tmp_path, get_max_read_pixels
):
    pixels = np.tile(Raster(multiband_dataset / "val/images/000.tif").read(), (5, 7, 1))
    pixels[:, :200] = NODATA
    path = write_geotiff(tmp_path / "scene.tif", pixels, NODATA)
    opts = ["TEST.TILE_SIZE", 128]
    run_cli(
        "predict",
        path,
        "--weights",
        weights,
        "--output",
        tmp_path / "out",
        "--confidence",
        "--attention",
        *opts,
    )
    assert get_max_read_pixels() <= 128**2
    result = afa_d2.load(weights, opts)(path)
    is_nodata = pixels[..., 0] == NODATA
    with rasterio.open(path) as source, rasterio.open(tmp_path / "out/scene.tif") as output:
        assert (output.crs, output.transform, output.nodata) == (source.crs, source.transform, 255)
        np.testing.assert_array_equal(output.read(1), np.where(is_nodata, 255, result.labels))
    confidence = Raster(tmp_path / "out/confidence/scene.tif").read()[..., 0]
    np.testing.assert_allclose(confidence, 255 * result.confidence * ~is_nodata, atol=0.51)


def test_full_disk_leaves_no_partial_geotiff(multiband_dataset, weights, tmp_path):
    rgb = np.random.default_rng(0).integers(256, size=(32, 32, 3)).repeat(16, 0).repeat(16, 1)
    path = write_geotiff(tmp_path / "scene.tif", convert_to_bands(rgb))
    with limit_file_size(3000), pytest.raises(SystemExit, match="Could not write"):
        run_cli("predict", path, "--weights", weights, "--output", tmp_path / "out")
    assert not (tmp_path / "out/scene.tif").exists()


def test_single_large_raster_is_read_by_window_for_training(
    multiband_dataset, tmp_path, monkeypatch, get_max_read_pixels
):
    monkeypatch.setattr(splits, "_MAX_UNDIVIDED_PIXELS", 256**2)
    monkeypatch.setattr(splits, "_WINDOW_SIZE", 256)
    labels = np.arange(512 * 768).reshape(512, 768, 1) % 768 // 16 % 2
    write_geotiff(tmp_path / "images/a.tif", np.float32(labels).repeat(2, 2))
    write_geotiff(tmp_path / "masks/a.tif", np.uint8(labels))
    train, val = (load_records(resolve_dataset_name(tmp_path, split)) for split in ("train", "val"))
    assert len(train) + len(val) == 6 and get_max_read_pixels() == 256**2
    mapper = TrainMapper(build_tiny_config("INPUT.RANGES", [[0, 1]] * 2, "INPUT.COLOR_JITTER", 0.0))
    for seed in range(5):
        sample = mapper(train[-1], np.random.default_rng(seed))
        is_labelled = sample["sem_seg"] != 255
        assert ((sample["image"][0] > 127) == sample["sem_seg"])[is_labelled].float().mean() > 0.97


@pytest.mark.parametrize("config", ["cityscapes/unet.yaml", "camvid/bpnet_s3_w32.yaml"])
def test_unet_and_bpnet_accept_multiband_input(multiband_dataset, tmp_path, config):
    opts = ["MODEL.BACKBONE.WIDTH", 4, "SOLVER.MAX_ITER", 1, "SOLVER.IMS_PER_BATCH", 2]
    opts += ["INPUT.CROP.SIZE", [64, 64], "MODEL.DEVICE", "cpu"]
    assert afa_d2.train(multiband_dataset, tmp_path, opts=opts, config_file=config).channels == 5
