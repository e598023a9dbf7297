"""Detectron2's readers get class indices from every record in ``DatasetCatalog``."""

import json
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, DatasetMapper, MetadataCatalog
from detectron2.data.detection_utils import read_image
from detectron2.evaluation import SemSegEvaluator
from detectron2.utils.file_io import PathManager
from detectron2.utils.visualizer import Visualizer
from PIL import Image

from afa_d2 import UserError
from afa_d2.data import load_records, read_labels
from afa_d2.data.datasets.camvid import CAMVID
from afa_d2.data.formats.registration import resolve_dataset_name
from afa_d2.evaluation import build_evaluator

from ..helpers import (
    convert_to_train_ids,
    make_block_map,
    make_random_image,
    save_image,
    write_bdd100k,
    write_cityscapes,
    write_geotiff,
)

SIZE = (32, 48)


def create_cityscapes(root, rng):
    label_ids = write_cityscapes(root, "val", frames=1)
    return "afa_cityscapes_val", convert_to_train_ids(*label_ids.values())


def create_bdd100k(root, rng):
    (labels,) = write_bdd100k(root, "val", frames=1).values()
    return "afa_bdd100k_val", labels


def create_camvid(root, rng):
    values = make_block_map(rng, 12, SIZE).astype(np.uint8)
    values[0, 0] = 11
    save_image(root / "CamVid/val/a.png", make_random_image(rng, SIZE))
    save_image(root / "CamVid/val_labels/a_L.png", np.uint8([*CAMVID.colors, (0, 0, 0)])[values])
    return "afa_camvid_val", np.where(values == 11, 255, values)


def create_pascal_context(root, rng):
    values = make_block_map(rng, 60, SIZE).astype(np.uint8)
    values[0, 0] = 0
    save_image(root / "VOC2010/JPEGImages/a.jpg", make_random_image(rng, SIZE))
    save_image(root / "VOC2010/SegmentationClassContext/a.png", values)
    (root / "VOC2010/ImageSets/Main").mkdir(parents=True)
    (root / "VOC2010/ImageSets/Main/val.txt").write_text("a\n")
    return "afa_pascal_context_59_val", np.where(values == 0, 255, values - 1)


def create_boundaries(root, rng):
    agreement = make_block_map(rng, 3, SIZE)
    save_image(root / "BSDS500/data/images/val/a.jpg", make_random_image(rng, SIZE))
    save_image(root / "BSDS500/data/groundTruth/val/a.png", np.uint8([0, 40, 255])[agreement])
    return "afa_bsds500_val", np.uint8([0, 255, 1])[agreement]


def create_prostate(root, rng):
    sitk = pytest.importorskip("SimpleITK")
    labels = make_block_map(rng, 2, SIZE).astype(np.uint8)
    directory = root / "PROMISE12/training_data"
    directory.mkdir(parents=True)
    for stem, voxels in (
        ("Case05", make_random_image(rng, SIZE)[..., 0]),
        ("Case05_segmentation", labels),
    ):
        sitk.WriteImage(sitk.GetImageFromArray(voxels[None]), str(directory / f"{stem}.mhd"))
    return "afa_promise12_val", labels


def create_palette_dataset(root, rng):
    labels = make_block_map(rng, 3, SIZE).astype(np.uint8)
    mask = Image.fromarray(labels)
    mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    for split in ("train", "val"):
        save_image(root / split / "images/a.png", make_random_image(rng, SIZE))
        (root / split / "masks").mkdir()
        mask.save(root / split / "masks/a.png")
    (root / "classes.txt").write_text("background\ncat\ndog\n")
    return resolve_dataset_name(root), labels


def create_polygon_dataset(root, rng):
    shape = {"label": "cat", "shape_type": "rectangle", "points": [[-1, -1], [60, 60]]}
    content = {"shapes": [shape], "imagePath": "a.png", "imageHeight": 32, "imageWidth": 48}
    for split in ("train", "val"):
        save_image(root / split / "a.png", make_random_image(rng, SIZE))
        (root / split / "a.json").write_text(json.dumps(content))
    (root / "classes.txt").write_text("background\ndog\ncat\n")
    return resolve_dataset_name(root), np.full(SIZE, 2)


def create_multiband_dataset(root, rng, band_count=3, class_count=3):
    labels = make_block_map(rng, class_count, SIZE).astype(np.uint16)
    for split in ("train", "val"):
        (root / split / "images").mkdir(parents=True)
        pixels = rng.integers(500, 10_000, (*SIZE, band_count), np.uint16)
        write_geotiff(root / split / "images/a.tif", pixels)
        save_image(root / split / "masks/a.png", labels)
    (root / "classes.txt").write_text("".join(f"c{index}\n" for index in range(class_count)))
    return resolve_dataset_name(root), labels


def map_record(record):
    return DatasetMapper(is_train=True, augmentations=[], image_format="RGB")(record)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    "create_dataset",
    [
        create_cityscapes,
        create_bdd100k,
        create_camvid,
        create_pascal_context,
        create_boundaries,
        create_prostate,
        create_palette_dataset,
        create_polygon_dataset,
        create_multiband_dataset,
    ],
)
def test_detectron2_readers_get_class_indices(create_dataset, datasets_root, rng, monkeypatch):
    for alias, builtin in (("int", int), ("float", float)):  # Detectron2 0.6 uses these
        monkeypatch.setattr(np, alias, builtin, raising=False)
    name, expected = create_dataset(datasets_root, rng)
    metadata = MetadataCatalog.get(name)
    (record,) = pickle.loads(pickle.dumps(DatasetCatalog.get(name)))
    sample = map_record(record)
    np.testing.assert_array_equal(sample["sem_seg"], expected)

    visualizer = Visualizer(read_image(record["file_name"], "RGB"), metadata)
    drawn = []
    monkeypatch.setattr(visualizer, "draw_sem_seg", lambda labels, **_: drawn.append(labels))
    visualizer.draw_dataset_dict(record)
    np.testing.assert_array_equal(drawn, [expected])

    prediction = torch.as_tensor(np.where(expected == 255, 0, expected)).long()
    logits = torch.eye(len(metadata.stuff_classes))[prediction].permute(2, 0, 1)
    evaluators = [SemSegEvaluator(name, distributed=False)]
    if create_dataset is not create_boundaries:
        assert metadata.evaluator_type == "sem_seg"  # by which DeepLab's trainer chooses
        evaluators.append(build_evaluator(name))
    for evaluator in evaluators:
        for inputs in (sample, load_records(name)[0]):
            evaluator.reset()
            evaluator.process([inputs], [{"sem_seg": logits}])
            assert evaluator.evaluate()["sem_seg"]["mIoU"] == pytest.approx(100)


@pytest.mark.slow
def test_spawned_worker_reads_class_indices(datasets_root, rng):
    name, expected = create_cityscapes(datasets_root, rng)
    path = DatasetCatalog.get(name)[0]["sem_seg_file_name"]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        actual = pool.submit(read_image, path, "L").result()
    np.testing.assert_array_equal(actual[..., 0], expected)


def test_dataset_derived_from_catalog_records_is_read(datasets_root, rng):
    name, expected = create_cityscapes(datasets_root, rng)
    DatasetCatalog.register("derived", lambda: DatasetCatalog.get(name)[:1])
    MetadataCatalog.get("derived").stuff_classes = MetadataCatalog.get(name).stuff_classes
    np.testing.assert_array_equal(read_labels(load_records("derived")[0]), expected)


def test_local_path_is_a_mask_of_class_indices(datasets_root, rng):
    name, expected = create_cityscapes(datasets_root, rng)
    path = DatasetCatalog.get(name)[0]["sem_seg_file_name"]
    np.testing.assert_array_equal(Image.open(PathManager.get_local_path(path)), expected)
    with pytest.raises(UserError, match="plain string"):
        PathManager.open(str(path), "rb")


@pytest.mark.parametrize(
    "options, message", [({"class_count": 300}, "300 classes"), ({"band_count": 5}, "5 bands")]
)
def test_data_that_detectron2_readers_would_truncate_raises(tmp_path, rng, options, message):
    name, _ = create_multiband_dataset(tmp_path, rng, **options)
    with pytest.raises(UserError, match=message):
        map_record(DatasetCatalog.get(name)[0])


def test_unlabelled_split_is_mapped_but_not_evaluated(datasets_root):
    write_cityscapes(datasets_root, "test", frames=1)
    assert "sem_seg" not in map_record(DatasetCatalog.get("afa_cityscapes_test")[0])
    with pytest.raises(KeyError, match="its split has no labels"):
        SemSegEvaluator("afa_cityscapes_test")
