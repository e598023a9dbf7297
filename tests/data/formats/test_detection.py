"""Directory layouts, polygons and mask encodings, as labelling tools export them."""

import base64
import io
import unicodedata

import cv2
import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools import mask as coco_mask

from afa_d2 import UserError
from afa_d2.visualization.drawing import colorize

from ...helpers import read_dataset_labels, read_labels_by_stem, save_image
from .exports import NAMES, SPLITS, make_expected_labels, make_image, make_labels, write_file

COLORS = [(0, 0, 0), (128, 0, 0), (0, 128, 0)]


def write_dataset(
    root,
    image_template="{s}/images/a{n}.png",
    mask_template="{s}/masks/a{n}.png",
    encode_labels=lambda labels, n: labels,
    split_names=SPLITS,
):
    """In the path templates, ``{s}`` is the split's name and ``{n}`` the sample's index."""
    for split_name, indices in zip(split_names, SPLITS.values(), strict=True):
        for n in indices:
            save_image(root / image_template.format(s=split_name, n=n), make_image(n))
            if mask_template:
                save_image(
                    root / mask_template.format(s=split_name, n=n), encode_labels(make_labels(n), n)
                )


@pytest.mark.parametrize(
    "images, masks, split_names",
    [
        ("images/{s}/a{n}.jpg", "annotations/{s}/a{n}.png", ["training", "validation"]),
        ("img_dir/{s}/a{n}.jpg", "ann_dir/{s}/a{n}.png", SPLITS),
        ("{s}/a{n}_jpg.rf.1.jpg", "{s}/a{n}_jpg.rf.1_mask.png", ["train", "valid"]),
        ("Export 3/{s}/Images/a{n}.JPG", "Export 3/{s}/Masks/A{n}.PNG", ["Train", "Val"]),
        ("{s}_images/a{n}.png", "{s}_masks/a{n}_mask.gif", SPLITS),
        ("{s}/images/a{n}_0000.png", "{s}/labels/a{n}.png", SPLITS),
        ("{s}/images/a{n}_sat.png", "{s}/masks/a{n}_gt.png", SPLITS),
        ("{s}/a{n}.png", "{s}annot/a{n}.png", SPLITS),
        ("{s}/tile {n}/images/a.png", "{s}/tile {n}/masks/a.png", SPLITS),
        ("{s}/photos/a{n}.png", "{s}/masks/a{n}.png", SPLITS),
        ("{s}/photos/a{n}.png", "{s}/truth/a{n}.png", SPLITS),
        ("{s}/images/image_{n}.png", "{s}/masks/mask_{n}.png", SPLITS),
        ("images/{s}/a{n}.png", "masks/a{n}.png", SPLITS),
        ("site/{s}/images/a{n}.png", "masks/{s}/site/a{n}.png", SPLITS),
        ("{s}/images/é{n}.png", unicodedata.normalize("NFD", "{s}/masks/é{n}.png"), SPLITS),
    ],
)
def test_all_layouts_give_the_same_labels(tmp_path, images, masks, split_names):
    write_dataset(tmp_path, images, masks, split_names=split_names)
    write_file(tmp_path / "classes.txt", "\n".join(NAMES))
    np.testing.assert_equal(read_dataset_labels(tmp_path), (NAMES, make_expected_labels()))


def test_cvat_voc_export_is_read(tmp_path):
    write_dataset(
        tmp_path,
        "JPEGImages/a{n}.jpg",
        "SegmentationClass/a{n}.png",
        lambda x, n: colorize(x, COLORS),
    )
    write_dataset(
        tmp_path, "JPEGImages/a{n}.jpg", "SegmentationObject/a{n}.png", lambda x, n: 3 - x
    )
    rows = (f"{name}:{r},{g},{b}::" for name, (r, g, b) in zip(NAMES, COLORS, strict=True))
    write_file(tmp_path / "labelmap.txt", "\n".join(["# label:color_rgb:parts:actions", *rows]))
    for split, indices in SPLITS.items():
        write_file(
            tmp_path / f"ImageSets/Segmentation/{split}.txt", "\n".join(f"a{n}" for n in indices)
        )
    np.testing.assert_equal(read_dataset_labels(tmp_path), (NAMES, make_expected_labels()))


def test_split_assignment_is_stable_when_images_are_added(tmp_path):
    def get_val_indices(count):
        for n in range(count):
            save_image(tmp_path / f"images/{n}.png", make_image(n))
            save_image(tmp_path / f"masks/{n}.png", np.uint8(np.arange(1920).reshape(40, 48) > n))
        return {int((x == 0).sum()) - 1 for x in read_dataset_labels(tmp_path)[1]["val"]}

    indices_of_30 = get_val_indices(30)
    indices_of_60 = get_val_indices(60)
    assert 6 <= len(indices_of_60) <= 20
    assert indices_of_30 == {n for n in indices_of_60 if n < 30}


def test_unknown_layout_raises_single_line_error(tmp_path):
    write_dataset(tmp_path, "pictures/a{n}.jpg", "")
    with pytest.raises(UserError, match=r"pictures/ \(5 .jpg\).*understood.*COCO") as error:
        read_dataset_labels(tmp_path)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    "pattern",
    ["{s}/masks/a{n}-{name}-0.png", "{s}/masks/{name}/a{n}.png", "{s}/masks/a{n}/{name}.png"],
)
def test_per_class_masks_are_merged(tmp_path, pattern):
    for label, name in list(enumerate(NAMES))[1:]:
        masks = pattern.replace("{name}", name)
        write_dataset(
            tmp_path,
            mask_template=masks,
            encode_labels=lambda x, n, label=label: (x == label) * np.uint8(255),
        )
    np.testing.assert_equal(read_dataset_labels(tmp_path), (NAMES, make_expected_labels()))


def test_per_instance_masks_in_per_image_directories_are_merged(tmp_path):
    for label, name in ((1, "f3a9"), (2, "0b7c")):
        masks = f"{{s}}/id{{n}}/masks/{name}{{n}}e.png"
        write_dataset(
            tmp_path,
            "{s}/id{n}/images/id{n}.png",
            masks,
            lambda x, n, k=label: (x == k) * np.uint8(255),
        )
    names = ["background", "foreground"]
    np.testing.assert_equal(
        read_dataset_labels(tmp_path), (names, make_expected_labels(lambda x: x > 0))
    )


def test_single_class_mask_uses_the_dataset_encoding(tmp_path):
    write_dataset(tmp_path, encode_labels=lambda x, n: x if n else np.ones_like(x))
    write_file(
        tmp_path / "classes.txt", "background 9 9 9\nleaf 0 200 0\nstem 200 0 0\nignore 1 1 1"
    )
    assert (read_dataset_labels(tmp_path)[1]["train"][0] == 1).all()


def test_per_file_palettes_require_class_colors(tmp_path):
    def permute_palette(labels, n):
        mask = Image.fromarray((labels + n) % 3)
        mask.putpalette(np.roll(COLORS, n, 0).ravel().tolist())
        return mask

    write_dataset(tmp_path, encode_labels=permute_palette)
    write_file(tmp_path / "classes.txt", "\n".join(NAMES))
    with pytest.raises(UserError, match="indices are no labels"):
        read_dataset_labels(tmp_path)
    write_file(tmp_path / "classes.txt", "background #000000\nleaf #800000\nstem #008000")
    np.testing.assert_equal(read_dataset_labels(tmp_path), (NAMES, make_expected_labels()))


BINARY_ENCODERS = {
    "soft.png": lambda x: cv2.blur(x, (3, 1)),
    "lossy.jpg": lambda x: x,
    "alpha.png": lambda x: np.dstack([np.full_like(x, 90)] * 3 + [x]),
    "red.png": lambda x: np.dstack([x, 0 * x, 0 * x]),
    "deep.tif": lambda x: x * np.uint16(257),
    "bits.png": lambda x: x > 0,
}


@pytest.mark.parametrize("name", BINARY_ENCODERS)
def test_binary_masks_need_no_class_list(tmp_path, name):
    def encode_labels(labels, n):
        stored = BINARY_ENCODERS[name]((labels > 0) * np.uint8(255))
        if "soft" in name:
            is_antialiased = (stored > 0) & (stored < 255)
            return np.where(is_antialiased, stored + 7 * n, stored)
        return stored

    write_dataset(tmp_path, mask_template="{s}/masks/a{n}" + name[-4:], encode_labels=encode_labels)
    np.testing.assert_equal(read_dataset_labels(tmp_path)[1], make_expected_labels(lambda x: x > 0))


@pytest.mark.parametrize(
    "encode_labels, message",
    [
        (lambda x, n: np.uint8([0, 128, 255])[x], "label 128"),
        (lambda x, n: (x > 0) * np.uint8(255 if n else 1), "`255 ignore`"),
    ],
)
def test_ambiguous_binary_masks_raise(tmp_path, encode_labels, message):
    write_dataset(tmp_path, encode_labels=encode_labels)
    with pytest.raises(UserError, match=message):
        read_dataset_labels(tmp_path)


def test_labelme_shapes_are_rasterized_in_order(tmp_path):
    patch = io.BytesIO()
    Image.fromarray(np.eye(3, dtype=np.uint8) * 255).save(patch, "PNG")
    shapes = [
        {"label": "leaf", "shape_type": "rectangle", "points": [[19, 9], [2, 1]]},
        {"label": "stem", "shape_type": "polygon", "points": [[4, 2], [8, 2], [8, 5], [4, 5]]},
        {"label": "__ignore__", "points": [[0, 30], [3, 30], [3, 39], [0, 39]]},
        {"label": "bud", "shape_type": "circle", "points": [[30, 25], [30, 33]]},
        {"label": "stem", "shape_type": "mask", "points": [[40, 1], [42, 3]]},
    ]
    shapes[-1]["mask"] = base64.b64encode(patch.getvalue()).decode()
    for n in range(2):
        save_image(tmp_path / f"a{n}.jpg", make_image(n))
        write_file(tmp_path / f"a{n}.json", {"shapes": shapes, "imagePath": f"..\\old\\{n}.jpg"})
    expected = np.full((40, 48), "background")
    expected[1:10, 2:20] = "leaf"
    expected[30:, :4] = ""
    expected[[1, 2, 3], [40, 41, 42]] = "stem"
    expected[2:6, 4:9] = "stem"
    rows, columns = np.ogrid[:40, :48]
    expected[(rows - 25) ** 2 + (columns - 30) ** 2 <= 64] = "bud"
    np.testing.assert_equal(read_labels_by_stem(tmp_path), {"a0": expected, "a1": expected})


@pytest.mark.parametrize(
    "annotation_path", ["{s}/_annotations.coco.json", "annotations/instances_{s}2017.json"]
)
def test_coco_polygons_and_rles_are_read(tmp_path, annotation_path):
    write_dataset(tmp_path, "{s}/a{n}.jpg", "")
    categories = [{"id": 0, "name": "plants", "supercategory": "none"}]
    categories += [{"id": 7 * k, "name": NAMES[k], "supercategory": "plants"} for k in (2, 1)]
    for split, indices in SPLITS.items():
        annotations = []
        for n in indices:
            rle = coco_mask.encode(np.asfortranarray(make_labels(n) == 2).view(np.uint8))
            rle["counts"] = rle["counts"].decode()
            if n % 2:
                changes = np.flatnonzero(np.diff((make_labels(n) == 2).ravel("F"))) + 1
                rle["counts"] = np.diff([0, *changes, 40 * 48]).tolist()
            square = [[3 + n, 4, 20 + n, 4, 20 + n, 20, 3 + n, 20]]
            for category, segmentation in ((7, square), (14, rle)):
                annotations.append(
                    {"image_id": n, "category_id": category, "segmentation": segmentation}
                )
        images = [{"id": n, "file_name": f"a{n}.jpg", "height": 40, "width": 48} for n in indices]
        content = {"images": images, "annotations": annotations, "categories": categories}
        write_file(tmp_path / annotation_path.format(s=split), content)
    np.testing.assert_equal(read_dataset_labels(tmp_path), (NAMES, make_expected_labels()))


def test_yolo_polygons_are_read_and_boxes_raise(tmp_path):
    write_dataset(tmp_path, "images/{s}/a{n}.jpg", "")
    write_file(tmp_path / "data.yaml", yaml.safe_dump({"names": {0: "leaf", 1: "stem"}}))
    for split, indices in SPLITS.items():
        for n in indices:
            lines = []
            boxes = [(3 + n, 4, 19 + n, 19), (10, 24 + n, 39, 35)]
            for label, (x0, y0, x1, y1) in enumerate(boxes):
                points = np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]]) / (48, 40)
                lines.append(" ".join([str(label), *(f"{x:.6f}" for x in points.ravel())]))
            write_file(tmp_path / f"labels/{split}/a{n}.txt", "\r\n".join(lines))
    np.testing.assert_equal(read_dataset_labels(tmp_path), (NAMES, make_expected_labels()))
    for path in tmp_path.glob("labels/*/*"):
        path.write_text("0 0.5 0.5 0.2 0.2")
    with pytest.raises(UserError, match="boxes but no outlines"):
        read_dataset_labels(tmp_path)


def test_pascal_voc_is_read_as_released(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2012"

    def encode_labels(labels, n):
        mask = Image.fromarray(np.uint8([0, 15, 255])[labels])
        mask.putpalette([channel for index in range(256) for channel in (index, 0, 9)])
        return mask

    image_template = "JPEGImages/2008_00000{n}.jpg"
    write_dataset(root, image_template, "SegmentationClass/2008_00000{n}.png", encode_labels)
    write_dataset(root, image_template, "SegmentationObject/2008_00000{n}.png", lambda x, n: 2 - x)
    save_image(root / "JPEGImages/2009_000001.jpg", make_image(9))
    write_file(root / "Annotations/2008_000000.xml", "<annotation><object/></annotation>")
    for split, indices in {**SPLITS, "trainval": range(5)}.items():
        lines = "\n".join(f"2008_00000{n}" for n in indices)
        write_file(root / f"ImageSets/Segmentation/{split}.txt", lines)
        write_file(root / f"ImageSets/Main/{split}.txt", "2009_000001")
    names, splits = read_dataset_labels(tmp_path)
    assert (len(names), names[15]) == (21, "person")
    np.testing.assert_equal(splits, make_expected_labels(lambda x: np.uint8([0, 15, 255])[x]))


def test_ade20k_is_read_as_released(tmp_path):
    templates = "images/{s}/ADE_{n}.jpg", "annotations/{s}/ADE_{n}.png"
    write_dataset(tmp_path, *templates, split_names=["training", "validation"])
    rows = [
        "Idx\tRatio\tTrain\tVal\tName",
        "1\t0.15\t11664\t1172\twall",
        "2\t0.1\t6046\t612\tbuilding, edifice",
    ]
    write_file(tmp_path / "objectInfo150.txt", "\n".join(rows))
    write_file(tmp_path / "sceneCategories.txt", "ADE_0 airport_terminal")
    expected = make_expected_labels(lambda x: np.uint8([255, 0, 1])[x])
    np.testing.assert_equal(
        read_dataset_labels(tmp_path), (["wall", "building, edifice"], expected)
    )


@pytest.mark.parametrize("class_list", [None, "background 0 0 0\nleaf 255 255 255"])
def test_one_file_with_other_values_never_makes_the_foreground_ignored(tmp_path, class_list):
    def encode_labels(labels, n):
        return np.uint8([0, 255, 255 if n else 1])[labels]

    write_dataset(tmp_path, encode_labels=encode_labels)
    if class_list:
        write_file(tmp_path / "classes.txt", class_list)
    with pytest.raises(UserError, match="`255 ignore`"):
        read_dataset_labels(tmp_path)
