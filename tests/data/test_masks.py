"""Decoding images and masks in common modes and encodings."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from afa_d2 import UserError
from afa_d2.data import LabelSpace, read_image
from afa_d2.data.datasets.camvid import CAMVID
from afa_d2.data.label_space import generate_colors
from afa_d2.data.readers.masks import encode_mask, read_mask
from afa_d2.data.records import detect_mask_encoding
from afa_d2.visualization.drawing import colorize

from ..helpers import make_block_map, make_random_image, read_sample, save_image


def apply_palette(labels, palette):
    image = Image.fromarray(labels)
    image.putpalette(np.ravel(palette).tolist())
    return image


def quantize_colors(rgb):
    return Image.fromarray(rgb).quantize(256, Image.Quantize.MAXCOVERAGE)


def read_masks(paths, label_space):
    label_space = detect_mask_encoding(list(map(str, paths)), label_space)
    return [read_mask(path, label_space) for path in paths]


MASK_ENCODERS = {
    "grey": lambda x: x,
    "16-bit": lambda x: x.astype(np.uint16),
    "grey as RGB": lambda x: np.dstack([x] * 3),
    "grey as RGBA": lambda x: Image.fromarray(x).convert("RGBA"),
    "grey with alpha": lambda x: Image.fromarray(x).convert("LA"),
    "any palette": lambda x: apply_palette(x, generate_colors(256)),
    "class palette": lambda x: apply_palette(x, [*CAMVID.colors, *[(0, 0, 0)] * 245]),
    "renumbered grey palette": lambda x: quantize_colors(np.dstack([x] * 3)),
    "colours": lambda x: colorize(x, CAMVID.colors),
    "colours with alpha": lambda x: Image.fromarray(colorize(x, CAMVID.colors)).convert("RGBA"),
    "renumbered colour palette": lambda x: quantize_colors(colorize(x, CAMVID.colors)),
}


@pytest.mark.parametrize("encoding", MASK_ENCODERS)
@given(st.sets(st.sampled_from([*range(11), 255]), min_size=1), st.integers(0, 9))
def test_every_mask_encoding_gives_the_same_labels(tmp_path_factory, encoding, values, seed):
    labels = make_block_map(np.random.default_rng(seed), sorted(values), (20, 30), 2).astype(
        np.uint8
    )
    every_class = np.uint8([[*range(11), 255]])
    directory = tmp_path_factory.mktemp("masks")
    paths = [
        save_image(directory / f"{index}.png", MASK_ENCODERS[encoding](mask))
        for index, mask in enumerate([labels, every_class])
    ]
    np.testing.assert_equal(read_masks(paths, CAMVID), [labels, every_class])


@pytest.mark.parametrize("mode", ["1", "L", "RGB", "P"])
def test_black_and_white_masks_read_as_their_declared_classes(tmp_path, mode):
    label_space = LabelSpace(
        ("background", "object"), ((0, 0, 0), (255, 255, 255)), ignored_colors=()
    )
    labels = np.eye(4, dtype=np.uint8)
    path = save_image(tmp_path / "mask.png", Image.fromarray(labels * 255).convert(mode))
    np.testing.assert_array_equal(read_masks([path], label_space), [labels])


@pytest.mark.parametrize("class_count", [11, 300])
def test_encoded_masks_round_trip(tmp_path, class_count):
    label_space = LabelSpace(tuple(map(str, range(class_count))), generate_colors(class_count))
    labels = np.arange(class_count, dtype=label_space.dtype)[None]
    (tmp_path / "mask.png").write_bytes(encode_mask(labels, label_space))
    np.testing.assert_array_equal(np.asarray(Image.open(tmp_path / "mask.png")), labels)
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.png", label_space), labels)


@pytest.mark.parametrize(
    "name, pixels, message",
    [
        ("a.png", np.uint8([[0, 21]]), "label 21.*0-10"),
        ("a.png", np.uint16([[0, 256]]), "label 256"),
        ("a.tif", np.int32([[0, -1]]), "label -1"),
        ("a.tif", np.float32([[0, 0.5]]), "label 0.5"),
        ("a.png", np.uint8([[[128, 0, 0], [1, 2, 3]]]), r"\(1, 2, 3\)"),
        ("a.jpg", np.uint8([[0, 1]]), "JPEG"),
    ],
)
def test_invalid_mask_error_names_file_and_cause(tmp_path, name, pixels, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read_masks(
            [save_image(tmp_path / name, pixels)], replace(CAMVID, ignores_other_colors=False)
        )


@pytest.mark.parametrize(
    "mode, suffix", [("L", "png"), ("RGBA", "PNG"), ("CMYK", "tif"), ("P", "gif")]
)
def test_images_of_any_mode_read_as_rgb(tmp_path, mode, suffix):
    grey = np.dstack([np.uint8([[0, 51], [102, 255]])] * 3)
    path = save_image(tmp_path / f"bild ä.{suffix}", Image.fromarray(grey).convert(mode))
    np.testing.assert_array_equal(read_image(path), grey)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("channels", [1, 3])
def test_16_bit_image_without_ranges_raises(tmp_path, name, channels):
    cv2.imwrite(str(tmp_path / name), np.full((4, 4, channels), 1000, np.uint16))
    with pytest.raises(UserError, match="bits"):
        read_image(tmp_path / name)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_truncated_image_error_names_file(tmp_path, name):
    path = save_image(tmp_path / name, make_random_image(np.random.default_rng(0), (200, 200)))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UserError, match=f"Cannot read .*{name}"):
        read_image(path)


def test_exif_orientation_matches_opencv(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save_image(
        tmp_path / "a.png", make_random_image(np.random.default_rng(0), (16, 24)), exif=exif
    )
    assert read_image(path).shape == (24, 16, 3)
    np.testing.assert_array_equal(read_image(path), cv2.imread(str(path))[..., ::-1])
    mask = save_image(tmp_path / "mask.png", np.zeros((16, 24), np.uint8))
    with pytest.raises(UserError, match="EXIF"):
        read_sample({"file_name": path, "sem_seg_file_name": mask, "label_space": CAMVID})
