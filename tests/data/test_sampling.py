"""Augmentation, centroids and samplers."""

import os
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
import torchvision.transforms.functional as TF
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from afa_d2 import UserError
from afa_d2.data import augmentation, build_train_loader, centroids, load_records, read_labels
from afa_d2.data.augmentation import Augmentation
from afa_d2.data.sampling import ClassUniformSampler

from ..helpers import build_tiny_config, make_block_map, make_random_image, write_cityscapes

NO_COLOR_JITTER = {"color_jitter": 0, "hue_jitter": 0}


@given(st.integers(0, 10_000))
def test_labels_stay_aligned_with_image_and_padding_is_ignored(seed):
    rng = np.random.default_rng(seed)
    labels = make_block_map(rng, 5, (96, 128), 32).astype(np.uint8)
    image = np.dstack([50 + 40 * labels] * 3)
    image, labels = Augmentation([80, 100], **NO_COLOR_JITTER)(image, labels, 255, rng)
    assert labels.shape == image.shape[:2] == (80, 100)
    is_uniform = ndimage.minimum_filter(labels, 5) == ndimage.maximum_filter(labels, 5)
    is_uniform[:2] = is_uniform[-2:] = is_uniform[:, :2] = is_uniform[:, -2:] = False
    expected = np.where(labels == 255, 0, 50 + 40 * labels.astype(int))
    np.testing.assert_array_equal(image[is_uniform, 0], expected[is_uniform])


def test_flip_only_augmentation_is_identity_or_horizontal_flip():
    rng = np.random.default_rng(0)
    image = make_random_image(rng, (33, 50))
    labels = make_block_map(rng, 5, (33, 50), 1).astype(np.uint8)
    flip = Augmentation([33, 50], (1, 1), rotation=0, **NO_COLOR_JITTER)
    steps = set()
    for _ in range(10):
        actual = flip(image, labels, 255, rng)
        step = 1 if (actual[1] == labels).all() else -1
        steps.add(step)
        np.testing.assert_equal(actual, (image[:, ::step], labels[:, ::step]))
    assert steps == {1, -1}


def test_rotation_corners_are_ignored():
    rotate = Augmentation([64, 64], (1, 1))
    rng = np.random.default_rng(0)
    blank = np.zeros((64, 64, 3), np.uint8)
    masks = np.stack([rotate(blank, blank[..., 0].copy(), 255, rng)[1] for _ in range(20)])
    assert (masks[:, 0, 0] == 255).mean() > 0.7 and not masks[:, 8:-8, 8:-8].any()


@given(st.integers(0, 199), st.integers(0, 299))
def test_crop_contains_its_centroid(row, column):
    labels = np.zeros((200, 300), np.uint8)
    labels[row, column] = 1
    crop = Augmentation([40, 40], (1, 1), rotation=0, **NO_COLOR_JITTER)
    rng = np.random.default_rng(row)
    crop_geometry = crop.sample_geometry(labels.shape, rng, (row, column))
    _, crop_labels = crop(np.dstack([labels] * 3), labels, 255, rng, crop_geometry)
    assert crop_labels.sum() == 1


@pytest.mark.parametrize(
    "name, factor",
    [
        ("brightness", 1.25),
        ("contrast", 0.75),
        ("contrast", 1.25),
        ("saturation", 1.25),
        ("hue", -0.2),
    ],
)
def test_color_adjustments_match_torchvision(name, factor):
    image = make_random_image(np.random.default_rng(0), (64, 64))
    expected = np.asarray(getattr(TF, f"adjust_{name}")(Image.fromarray(image), factor))
    actual = getattr(augmentation, f"_adjust_{name}")(image.copy(), factor)
    assert np.abs(actual.astype(int) - expected).mean() < 2


def test_centroids_are_centers_of_mass_in_complete_tiles_and_cached(datasets_root, monkeypatch):
    write_cityscapes(datasets_root, "train", frames=2, size=(40, 70))
    records = load_records("afa_cityscapes_train")
    expected = []
    for index, record in enumerate(records):
        for left in (0, 32):
            tile = read_labels(record)[:32, left : left + 32]
            for label in np.unique(tile[tile != 255]):
                row, column = ndimage.center_of_mass(tile == label)
                expected.append([index, label, int(row), left + int(column)])
    assert centroids.compute_class_centroids(records, 32).tolist() == expected
    monkeypatch.setattr(centroids, "_compute_record_centroids", lambda record, tile_size: [])
    assert centroids.compute_class_centroids(records, 32).tolist() == expected
    os.utime(records[0]["sem_seg_file_name"], ns=(1, 1))
    assert centroids.compute_class_centroids(records, 32).tolist() == []


def test_epoch_is_class_uniform_and_excludes_extra_records_after_off_epoch():
    # The row of each centroid is its class. Records from 40 on are extra.
    rows = np.array([[record, label, label, 0] for record in range(100) for label in range(4)])
    sampler = ClassUniformSampler(
        40, 0, num_classes=4, fraction=0.5, centroids=rows, extra_classes=[3], extra_off_epoch=2
    )
    epochs = [[sampler[40 * epoch + index] for index in range(40)] for epoch in range(4)]
    for epoch_index, epoch in enumerate(epochs):
        counts = Counter(sample.centroid and sample.centroid[0] for sample in epoch)
        assert counts == {None: 20, 0: 5, 1: 5, 2: 5, 3: 5}
        extra = {sample.centroid for sample in epoch if sample.record_index >= 40}
        assert extra == ({(3, 0)} if epoch_index < 2 else set())
    assert epochs[0] != epochs[1]


def test_epoch_without_class_uniform_sampling_has_each_record_once():
    sampler = ClassUniformSampler(7, 3)
    assert sorted(sampler[position].record_index for position in range(7, 14)) == list(range(7))


def test_samples_depend_only_on_iteration_number(shapes_dataset):
    def load_images(start_iteration, batch_count, *opts):
        cfg = build_tiny_config("DATASETS.FOLDER", shapes_dataset, "SOLVER.IMS_PER_BATCH", 4, *opts)
        loader = islice(build_train_loader(cfg).iterate_from(start_iteration), batch_count)
        return torch.stack([inputs["image"] for batch in loader for inputs in batch])

    accumulated = load_images(2, 2, "SOLVER.ACCUMULATION_STEPS", 2, "DATALOADER.NUM_WORKERS", 0)
    assert torch.equal(load_images(0, 3)[8:], accumulated)


def test_indivisible_batch_size_raises(shapes_dataset):
    with pytest.raises(UserError, match="does not divide"):
        build_train_loader(
            build_tiny_config("DATASETS.FOLDER", shapes_dataset, "SOLVER.ACCUMULATION_STEPS", 3)
        )
