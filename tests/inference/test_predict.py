"""``afa-d2 predict`` on images, and sliding-window inference."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import rasterio
import torch
from detectron2.engine import DefaultPredictor
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from afa_d2 import get_config, load
from afa_d2.checkpoint.format import read_checkpoint
from afa_d2.data.file_matching import assign_image_names, walk_files
from afa_d2.data.formats.registration import resolve_dataset_name
from afa_d2.evaluation.offline import evaluate_saved_predictions
from afa_d2.inference import batch_job
from afa_d2.inference.logits import Logits
from afa_d2.inference.predictor import Predictor
from afa_d2.inference.sliding_window import predict_sliding_window

from ..helpers import (
    build_tiny_model,
    make_random_image,
    read_directory_contents,
    read_validation_scores,
    run_cli,
    save_image,
)


@pytest.fixture
def predict(trained_run_directory, tmp_path):
    def run_predict(*args, output=tmp_path / "out"):
        run_cli(
            "predict",
            "--weights",
            trained_run_directory / "model_final.pth",
            *args,
            "--output",
            output,
        )
        return output

    return run_predict


def generate_image(seed=0, size=(40, 56)):
    return make_random_image(np.random.default_rng(seed), size)


def list_relative_paths(directory):
    return sorted(path.relative_to(directory).as_posix() for path in walk_files(directory))


def test_masks_match_default_predictor(predict, trained_run_directory, shapes_dataset):
    source = shapes_dataset / "val/images/000.png"
    output = predict(source, "--confidence", "--attention", "TEST.SCALES", "[0.5,1.0]")
    cfg = read_checkpoint(trained_run_directory / "model_final.pth").config(
        ["TEST.SCALES", [0.5, 1.0]]
    )
    logits = DefaultPredictor(cfg)(cv2.imread(str(source)))["sem_seg"].cpu()
    mask = Image.open(output / "000.png")
    np.testing.assert_array_equal(mask, logits.argmax(0))
    assert mask.mode == "P" and mask.getpalette()[3:6] == [230, 25, 75]
    confidence = np.asarray(Image.open(output / "confidence/000.png"))
    np.testing.assert_allclose(confidence, 255 * logits.amax(0).sigmoid(), atol=0.51)
    overlay = Image.open(output / "overlays/000.jpg")
    assert overlay.width == 64 < overlay.height  # the legend is below
    assert Image.open(output / "attention/000.png").width > 4 * 64


def test_metrics_of_saved_masks_match_online_evaluation(
    predict, trained_run_directory, shapes_dataset
):
    output = predict(shapes_dataset / "val/images", "--confidence")
    assert evaluate_saved_predictions(
        resolve_dataset_name(shapes_dataset), output
    ) == pytest.approx(read_validation_scores(trained_run_directory))


def test_inputs_with_the_same_stem_get_distinct_outputs(predict, tmp_path):
    for seed, name in enumerate(["a/x.png", "a/x.bmp", "b/X.PNG", "b/y.png", "b/._y.png"]):
        save_image(tmp_path / "in" / name, generate_image(seed), format="PNG")
    masks = sorted(path.name for path in predict(tmp_path / "in").glob("*.png"))
    assert masks == ["a_x_bmp.png", "a_x_png.png", "b_X_PNG.png", "y.png"]


@pytest.mark.slow
@given(
    st.sets(st.from_regex(r"([ab]/){0,2}(a_)?[xX](_png)?\.(png|jpg)", fullmatch=True), min_size=1)
)
def test_output_names_never_collide(paths):
    names = assign_image_names([Path(path) for path in paths])
    assert len({name.casefold() for name in names}) == len(paths)


def test_output_never_overwrites_an_input(predict, tmp_path):
    source = save_image(tmp_path / "in/a.png", generate_image())
    original_content = source.read_bytes()
    with pytest.raises(SystemExit, match="would overwrite"):
        predict(source, output=tmp_path / "in")
    assert source.read_bytes() == original_content


def test_outputs_inside_the_input_directory_are_not_inputs(predict, tmp_path):
    save_image(tmp_path / "in/a.png", generate_image())
    for _ in range(2):
        output = predict(tmp_path / "in", output=tmp_path / "in/results")
    assert list_relative_paths(output) == ["a.png", "overlays/a.jpg"]


def test_concurrent_predict_into_one_directory_is_rejected(predict, tmp_path, monkeypatch):
    first, second = (save_image(tmp_path / f"{name}.png", generate_image()) for name in "ab")
    run_image_jobs = batch_job.run_image_jobs

    def run_with_second_command(jobs, context):
        monkeypatch.setattr(batch_job, "run_image_jobs", run_image_jobs)
        with pytest.raises(SystemExit, match=r"Another process is writing.*--output"):
            predict(second)
        assert (tmp_path / "out/UNFINISHED.txt").exists()
        run_image_jobs(jobs, context)

    monkeypatch.setattr(batch_job, "run_image_jobs", run_with_second_command)
    assert list_relative_paths(predict(first)) == ["a.png", "overlays/a.jpg"]
    assert (predict(second) / "b.png").exists()


def test_image_replaces_all_outputs_of_a_geotiff_with_the_same_stem(predict, tmp_path):
    options = {"dtype": "uint8", "crs": "EPSG:32632", "transform": rasterio.Affine.scale(2, -2)}
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 56, 40, 3, **options) as file:
        file.write(generate_image().transpose(2, 0, 1))
    exports = ["--also", "own", "--also", "geojson"]
    predict(tmp_path / "a.tif", *exports)
    output = predict(tmp_path / "a.tif", "--confidence")
    assert {"a.tif", "own/a.tif", "geojson/a.geojson"} < set(read_directory_contents(output))
    predict(save_image(tmp_path / "a.png", generate_image(1)), "--also", "own")
    assert sorted(read_directory_contents(output)) == [
        "a.png",
        "geojson/classes.txt",
        "overlays/a.jpg",
        "own/a.png",
    ]


def test_invalid_inputs_fail_the_command_after_valid_ones_are_predicted(predict, tmp_path):
    for name in "az":
        save_image(tmp_path / f"in/{name}.png", generate_image())
    (tmp_path / "in/m.jpg").write_text("not an image")
    (tmp_path / "in/n.mp4").write_text("not a video")
    with pytest.raises(SystemExit, match=r"(?s)m\.jpg.*missing\.png.*n\.mp4"):
        predict(tmp_path / "in", tmp_path / "missing.png")
    assert sorted(path.name for path in (tmp_path / "out").glob("*.png")) == ["a.png", "z.png"]


def test_oversized_image_is_rejected_from_its_header(predict, tmp_path):
    (tmp_path / "huge.pgm").write_bytes(b"P5 20000 20000 255\n")
    with pytest.raises(SystemExit, match="over the limit"):
        predict(tmp_path / "huge.pgm")


@given(st.integers(1, 150), st.integers(1, 150), st.integers(16, 70), st.sampled_from([1, 8, 32]))
def test_sliding_window_reconstructs_the_identity(height, width, tile_size, alignment):
    image = np.random.default_rng(0).random((height, width, 3), np.float32)

    def predict_identity(tile):
        assert max(tile.shape[:2]) <= tile_size
        return Logits.from_values(torch.tensor(tile).permute(2, 0, 1))

    reconstructed = np.zeros_like(image)
    for window, logits in predict_sliding_window(predict_identity, image, tile_size, alignment):
        reconstructed[window] += logits.upsample().permute(1, 2, 0).numpy()
    np.testing.assert_allclose(reconstructed, image, atol=1e-6)


def test_overlapping_tiles_are_blended_linearly():
    tile_values = iter([0.0, 8.0])

    def predict_constant(tile):
        return Logits.from_values(torch.full((1, 1, 1), next(tile_values)), tile.shape[:2])

    tiles = predict_sliding_window(predict_constant, np.zeros((1, 100, 3)), tile_size=64)
    row = torch.cat([logits.upsample()[0, 0] for _, logits in tiles])
    assert (row[0], row[-1], row.diff().max()) == (0, 8, 1)


def test_only_images_too_large_for_memory_are_tiled():
    cfg = get_config("cityscapes/afa_dla102x.yaml")
    predictor = Predictor(cfg, build_tiny_model("TEST.SCALES", cfg.TEST.SCALES), range(19))
    assert predictor.compute_tile_size(1024, 2048) == 2048
    assert 512 <= predictor.compute_tile_size(10_000, 10_000) <= 1024


@pytest.mark.parametrize("size", [(200, 250), (240, 240), (131, 256)])
@pytest.mark.parametrize(
    "run_fixture, min_agreement",
    [("converged_run_directory", 0.97), ("trained_run_directory", 0.8)],
)
def test_tiled_prediction_agrees_with_untiled(
    request, shapes_dataset, run_fixture, min_agreement, size
):
    height, width = size
    image = np.tile(np.asarray(Image.open(shapes_dataset / "val/images/000.png")), (4, 4, 1))
    weights = request.getfixturevalue(run_fixture) / "model_final.pth"

    def predict_labels(tile_size):
        return load(weights, ["TEST.TILE_SIZE", tile_size])(image[:height, :width]).labels

    untiled = predict_labels(0)
    np.testing.assert_array_equal(predict_labels(256), untiled)
    assert (predict_labels(128) == untiled).mean() > min_agreement
