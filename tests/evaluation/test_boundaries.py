"""Boundary detection: datasets, training, evaluation and output files."""

import json
from collections import Counter

import numpy as np
import pytest
import torch
from detectron2.engine import DefaultPredictor
from PIL import Image
from scipy import ndimage
from scipy.io import loadmat, savemat

from afa_d2 import UserError, get_config
from afa_d2.checkpoint.format import read_checkpoint
from afa_d2.data import load_records, read_image, read_labels
from afa_d2.data.augmentation import Augmentation
from afa_d2.evaluation import build_evaluator
from afa_d2.evaluation.offline import evaluate_saved_predictions

from ..helpers import TINY, make_random_image, read_scores, run_cli, save_image

IMAGE_SIZE = (48, 64)


def save_ground_truth(path, annotations):
    cells = np.empty((1, len(annotations)), object)
    cells[0] = [{"Boundaries": np.uint8(annotation)} for annotation in annotations]
    path.parent.mkdir(parents=True, exist_ok=True)
    savemat(path, {"groundTruth": cells})


def draw_lines(*columns):
    annotation = np.zeros(IMAGE_SIZE, np.uint8)
    annotation[6:-6, list(columns)] = 1
    return annotation


def write_nyud(root):
    rng = np.random.default_rng(0)
    root = root / "NYUD"
    for kind, directory in (("image", "Images"), ("hha", "HHA")):
        for split, names in (
            ("train", ["img_5003", "img_5004"]),
            ("test", ["img_5801", "img_5802"]),
        ):
            rows = []
            for name in names:
                save_image(
                    root / split / directory / f"{name}.png", make_random_image(rng, IMAGE_SIZE)
                )
                rows.append(f"{split}/{directory}/{name}.png")
                if split == "train":
                    save_image(
                        root / f"train/GT/{name}.png", draw_lines(16) * 255 + draw_lines(40) * 200
                    )
                    rows[-1] += f" train/GT/{name}.png"
                else:
                    save_ground_truth(root / f"test/groundTruth/{name}.mat", [draw_lines(16, 32)])
            (root / f"{kind}-{split}.lst").write_bytes("\r\n".join([*rows, "", ""]).encode())


@pytest.fixture
def bsds_annotations(datasets_root):
    """One test image: all four annotators draw column 10, two draw 20, and one draws 30."""
    save_image(
        datasets_root / "BSDS500/data/images/test/1.jpg",
        make_random_image(np.random.default_rng(0), IMAGE_SIZE),
    )
    (datasets_root / "BSDS500/data/images/test/Thumbs.db").write_bytes(b"")
    annotations = [draw_lines(10), draw_lines(10), draw_lines(10, 20), draw_lines(10, 20, 30)]
    save_ground_truth(datasets_root / "BSDS500/data/groundTruth/test/1.mat", annotations)
    return annotations


@pytest.fixture(scope="module")
def nyud_models(tmp_path_factory):
    """A dataset root, and a checkpoint for each of RGB and HHA."""
    root = tmp_path_factory.mktemp("nyud")
    write_nyud(root)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DETECTRON2_DATASETS", str(root))
        for name in ("afa_dla34", "afa_dla34_hha"):
            run_cli("train", "--config-file", f"nyud/{name}.yaml", *TINY, "OUTPUT_DIR", root / name)
    return root, root / "afa_dla34/model_best.pth", root / "afa_dla34_hha/model_final.pth"


def predict_probabilities(weights, image, *opts):
    predictor = DefaultPredictor(read_checkpoint(weights).config(opts))
    return predictor(read_image(image)[..., ::-1])["boundary"].cpu().numpy()


def test_mat_and_png_ground_truth_give_the_same_labels(bsds_annotations, datasets_root):
    expected = draw_lines(10, 20) + draw_lines(30) * 255
    np.testing.assert_array_equal(read_labels(load_records("afa_bsds500_test")[0]), expected)
    mean = np.uint8(255 * np.mean(bsds_annotations, 0))
    for archive, name, pixels in [
        ("HED-BSDS", "bsds500", mean),
        ("PASCAL", "pascal", np.dstack([mean] * 3)),
    ]:
        directory = datasets_root / "BSDS500" / archive
        save_image(directory / "aug_data/0.0_0/1.jpg", np.zeros(IMAGE_SIZE, np.uint8))
        save_image(directory / "aug_gt/0.0_0/1.png", pixels)
        (directory / "train_pair.lst").write_text("aug_data/0.0_0/1.jpg aug_gt/0.0_0/1.png\n")
        (record,) = load_records(f"afa_{name}_rcf_train")
        np.testing.assert_array_equal(read_labels(record), expected)
    (directory / "aug_gt/0.0_0/1.png").unlink()
    with pytest.raises(UserError, match=r"1\.png.*PASCAL\.tar\.gz"):
        load_records("afa_pascal_rcf_train")


def test_nyud_uses_its_label_threshold_and_protocol(datasets_root):
    write_nyud(datasets_root)
    np.testing.assert_array_equal(
        read_labels(load_records("afa_nyud_hha_train")[0]), draw_lines(16)
    )
    evaluator = build_evaluator("afa_nyud_test")
    assert (evaluator.tolerance, evaluator.nms_radius) == (0.011, 4)


def test_bsds_augmentation_has_two_flips_three_scales_and_sixteen_rotations():
    augmentation = Augmentation.from_config(get_config("bsds500/afa_dla34.yaml"))
    rng = np.random.default_rng(0)
    warps = (augmentation.sample_geometry((320, 480), rng, None)[0][:, :2] for _ in range(2000))
    assert len(Counter(tuple(np.round(warp, 3).ravel() + 0.0) for warp in warps)) == 96


@pytest.mark.parametrize("seed", range(5))
def test_downsampling_keeps_a_boundary_connected(seed):
    augmentation = Augmentation(
        [64, 64], (0.5, 0.5), rotation=180, rotation_step=22.5, thin_lines=True
    )
    image = np.zeros((*IMAGE_SIZE, 3), np.uint8)
    labels = augmentation(image, draw_lines(21), 255, np.random.default_rng(seed))[1]
    _, component_count = ndimage.label(labels == 1, np.ones((3, 3)))
    assert component_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("map_format", ["8-bit", "16-bit", "RGB", "mat", "ucm2"])
def test_saved_maps_give_the_same_ods_in_every_format(bsds_annotations, tmp_path, map_format):
    probabilities = draw_lines(10) * 1.0 + draw_lines(20) * 0.6 + draw_lines(50) * 0.2
    pixels = np.uint8(255 * probabilities)
    directory = tmp_path / "maps"
    directory.mkdir()
    if map_format in ("mat", "ucm2"):
        ucm2 = np.zeros((97, 129))
        ucm2[2::2, 2::2] = probabilities
        variables = {"img": probabilities} if map_format == "mat" else {"ucm2": ucm2}
        savemat(directory / "1.mat", variables)
    else:
        images = {
            "8-bit": pixels,
            "16-bit": pixels * np.uint16(257),
            "RGB": np.dstack([pixels] * 3),
        }
        save_image(directory / "1.png", images[map_format])
    metrics = evaluate_saved_predictions("afa_bsds500_test", directory, nms=False)
    assert metrics["ODS"] == pytest.approx(12 / 13)  # recall 6/7 at precision 1


@pytest.mark.parametrize(
    "pixels, message",
    [
        (None, "no prediction for 1"),
        (np.zeros((64, 48), np.uint8), "48×64.*64×48"),
        (np.dstack([draw_lines(10) * 255, draw_lines(), draw_lines()]), "in colour"),
        (255 - draw_lines(10) * 255, "mostly white"),
    ],
)
def test_invalid_saved_maps_raise(bsds_annotations, tmp_path, pixels, message):
    if pixels is not None:
        save_image(tmp_path / "maps/1.png", pixels)
    with pytest.raises(UserError, match=message):
        evaluate_saved_predictions("afa_bsds500_test", tmp_path / "maps")


def test_best_checkpoint_is_selected_by_ods(nyud_models):
    root, best_weights, _ = nyud_models
    metrics = json.loads((root / "afa_dla34/inference/afa_nyud_test/scores.json").read_text())
    checkpoint = torch.load(best_weights)
    assert (checkpoint["metric"], checkpoint["score"]) == ("ODS", metrics["ODS"])
    assert "within 0.011 of the diagonal" in (root / "afa_dla34/log.txt").read_text()


def test_multi_scale_inference_averages_logits(nyud_models):
    root, weights, _ = nyud_models
    image = root / "NYUD/test/Images/img_5801.png"
    half, full, both = (
        torch.logit(torch.tensor(predict_probabilities(weights, image, "TEST.SCALES", scales)))
        for scales in ([0.5], [1.0], [0.5, 1.0])
    )
    assert both.shape == IMAGE_SIZE
    torch.testing.assert_close(both, (half + full) / 2, atol=1e-4, rtol=1e-4)


def test_predict_writes_soft_thin_and_binary_maps(nyud_models, tmp_path):
    root, weights, _ = nyud_models
    image = root / "NYUD/test/Images/img_5801.png"
    expected = predict_probabilities(weights, image)
    maps = {}
    for map_format in ("soft", "thin", "binary"):
        options = ["--boundaries", map_format, "--mat", "--output", tmp_path]
        if map_format == "binary":
            options += ["--threshold", 0.05]
        run_cli("predict", "--weights", weights, image, *options)
        maps[map_format] = np.asarray(Image.open(tmp_path / "img_5801.png"))
        np.testing.assert_allclose(
            loadmat(tmp_path / "mats/img_5801.mat")["img"], expected, atol=1e-6
        )
    np.testing.assert_allclose(maps["soft"], 255 * expected, atol=0.501)
    assert 0 < np.count_nonzero(maps["binary"]) <= np.count_nonzero(maps["thin"]) < expected.size
    assert set(np.unique(maps["binary"])) == {0, 255}
    assert maps["thin"][maps["binary"] > 0].all()


def test_rgb_and_hha_are_averaged_in_one_command(nyud_models, tmp_path, monkeypatch):
    root, rgb, hha = nyud_models
    monkeypatch.setenv("DETECTRON2_DATASETS", str(root))
    images = root / "NYUD/test/Images"
    depths = root / "NYUD/test/HHA"
    maps = tmp_path / "maps"
    run_cli(
        "predict", "--weights", rgb, images, "--partner", hha, depths, "--mat", "--output", maps
    )
    rgb_probabilities = predict_probabilities(rgb, images / "img_5802.png")
    hha_probabilities = predict_probabilities(hha, depths / "img_5802.png")
    expected = np.mean([rgb_probabilities, hha_probabilities], axis=0)
    np.testing.assert_allclose(loadmat(maps / "mats/img_5802.mat")["img"], expected, atol=1e-6)

    opts = ["MODEL.WEIGHTS", rgb, "TEST.PARTNER_WEIGHTS", hha, "OUTPUT_DIR", tmp_path]
    run_cli("train", "--eval-only", "--config-file", "nyud/afa_dla34_rgb_hha.yaml", *TINY, *opts)
    metrics = read_scores(tmp_path / "inference/afa_nyud_test/scores.json")
    assert metrics == evaluate_saved_predictions("afa_nyud_test", maps)
