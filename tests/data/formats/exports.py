"""Writers of one small dataset in each format. Samples 0 to 2 are train, and 3 and 4 are val."""

import json

import numpy as np

from ...helpers import make_random_image, save_image

NAMES = ["background", "leaf", "stem"]
SPLITS = {"train": [0, 1, 2], "val": [3, 4]}
HEIGHT, WIDTH = 40, 48


def get_boxes(index):
    """Return each class's inclusive left, top, right and bottom."""
    return {"leaf": (3 + index, 4, 19 + index, 19), "stem": (10, 24 + index, 39, 35)}


def make_labels(index):
    labels = np.zeros((HEIGHT, WIDTH), np.uint8)
    for name, (left, top, right, bottom) in get_boxes(index).items():
        labels[top : bottom + 1, left : right + 1] = NAMES.index(name)
    return labels


def make_image(index):
    return make_random_image(np.random.default_rng(index), (HEIGHT, WIDTH))


def make_expected_labels(convert=lambda x: x):
    return {split: [convert(make_labels(n)) for n in indices] for split, indices in SPLITS.items()}


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def list_polygons(index, margin=0):
    """A margin of 1 gives the outer pixel corners, for formats with continuous coordinates."""
    return [
        (
            name,
            [
                [left, top],
                [right + margin, top],
                [right + margin, bottom + margin],
                [left, bottom + margin],
            ],
        )
        for name, (left, top, right, bottom) in get_boxes(index).items()
    ]


def write_masks(directory, indices):
    for index in indices:
        save_image(directory / f"masks/a{index}.png", make_labels(index))


def write_object_masks(directory, indices):
    for index in indices:
        for label in (1, 2):
            mask = (make_labels(index) == label) * np.uint8(255)
            save_image(directory / f"masks/a{index}-{NAMES[label]}-0.png", mask)


def write_yolo(directory, indices):
    for index in indices:
        rows = [
            [NAMES.index(name) - 1, *(np.array(points) / (WIDTH, HEIGHT)).ravel().round(6)]
            for name, points in list_polygons(index)
        ]
        write_file(
            directory / f"labels/a{index}.txt", "\n".join(" ".join(map(str, x)) for x in rows)
        )


def write_labelme(directory, indices):
    for index in indices:
        shapes = [{"label": name, "points": points} for name, points in list_polygons(index)]
        write_file(
            directory / f"images/a{index}.json", {"shapes": shapes, "imagePath": f"a{index}.png"}
        )


def write_supervisely(directory, indices):
    for index in indices:
        objects = [
            {"classTitle": name, "geometryType": "polygon", "points": {"exterior": points}}
            for name, points in list_polygons(index)
        ]
        content = {"size": {"height": HEIGHT, "width": WIDTH}, "objects": objects}
        write_file(directory / f"ann/a{index}.png.json", content)


def write_vector(directory, indices):
    for index in indices:
        features = [
            {
                "type": "Feature",
                "properties": {"class": name},
                "geometry": {"type": "Polygon", "coordinates": [[*points, points[0]]]},
            }
            for name, points in list_polygons(index, margin=1)
        ]
        content = {"type": "FeatureCollection", "features": features}
        write_file(directory / f"labels/a{index}.geojson", content)


def write_coco(directory, indices):
    annotations = [
        {
            "image_id": index,
            "category_id": NAMES.index(name),
            "segmentation": [np.ravel(points).tolist()],
        }
        for index in indices
        for name, points in list_polygons(index, margin=1)
    ]
    content = {
        "images": [{"id": index, "file_name": f"a{index}.png"} for index in indices],
        "categories": [{"id": label, "name": NAMES[label]} for label in (1, 2)],
        "annotations": annotations,
    }
    write_file(directory / "instances.json", content)


def write_via(directory, indices):
    def build_region(name, points):
        xs, ys = zip(*points, strict=True)
        shape = {"name": "polygon", "all_points_x": xs, "all_points_y": ys}
        return {"shape_attributes": shape, "region_attributes": {"part": name}}

    content = {
        str(index): {
            "filename": f"a{index}.png",
            "regions": [build_region(*x) for x in list_polygons(index)],
        }
        for index in indices
    }
    write_file(directory / "via.json", content)


def write_cvat(directory, indices):
    elements = []
    for index in indices:
        polygons = (
            f'<polygon label="{name}" points="{";".join(f"{x},{y}" for x, y in points)}"/>'
            for name, points in list_polygons(index)
        )
        elements.append(f'<image name="a{index}.png">{"".join(polygons)}</image>')
    write_file(directory / "annotations.xml", f"<annotations>{''.join(elements)}</annotations>")


WRITERS = {
    "masks": write_masks,
    "object_masks": write_object_masks,
    "yolo": write_yolo,
    "labelme": write_labelme,
    "supervisely": write_supervisely,
    "vector": write_vector,
    "coco": write_coco,
    "via": write_via,
    "cvat": write_cvat,
}


def write_batch(directory, format_name, indices):
    for index in indices:
        save_image(directory / f"images/a{index}.png", make_image(index))
    WRITERS[format_name](directory, indices)


def write_export(root, format_name, splits=SPLITS):
    """Write a dataset with a directory for each key of ``splits``."""
    for split, indices in splits.items():
        write_batch(root / split, format_name, indices)
    if format_name == "yolo":
        write_file(root / "data.yaml", "names: [leaf, stem]\n")
    elif format_name == "masks":
        write_file(root / "classes.txt", "\n".join(NAMES))
    return root
