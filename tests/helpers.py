"""A model small enough to train in a test, generated datasets, and the command line in process."""

import json
import re
import resource
import socket
import time
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path

import av
import numpy as np
import rasterio
import torch
from detectron2.modeling import build_model
from PIL import Image
from pycocotools import mask as coco_mask

import afa_d2
from afa_d2 import UserError, get_config
from afa_d2.checkpoint.format import save_checkpoint
from afa_d2.cli import main
from afa_d2.data import load_records, read_labels
from afa_d2.data.datasets.cityscapes import LABEL_IDS
from afa_d2.data.formats.registration import get_dataset_info, resolve_dataset_name
from afa_d2.data.readers.samples import open_sample
from afa_d2.utils.file_io import OutputDirectory

ROOT = Path(__file__).parent.parent
TINY = [
    *("MODEL.WEIGHTS", ""),
    *("MODEL.BACKBONE.TRUNK", "test_resnet"),
    *("MODEL.SEM_SEG_HEAD.CONVS_DIM", 16),
    *("MODEL.SEM_SEG_HEAD.COMMON_STRIDE", 8),
    *("MODEL.NECK.WIDTHS", []),
    *("MODEL.PRECISION", "float32"),
    *("MODEL.DEVICE", "cpu"),
    *("INPUT.CROP.SIZE", [64, 64]),
    *("SOLVER.IMS_PER_BATCH", 2),
    *("SOLVER.MAX_ITER", 2),
    *("SOLVER.WARMUP_ITERS", 2),
    *("TEST.SCALES", [1.0]),
    *("TEST.FLIP", False),
    *("SEED", 0),
]
HYBRID = [
    *("MODEL.BACKBONE.TRUNK", "test_vit"),
    *("MODEL.BACKBONE.DETAIL_TRUNK", "test_resnet"),
    *("MODEL.SEM_SEG_HEAD.COMMON_STRIDE", 4),
]


def build_tiny_config(*opts, name="camvid/afa_dla34.yaml"):
    return get_config(name, [*TINY, *opts])


def build_tiny_model(*opts, **options):
    """With running statistics that differ from their initial values, ready to predict."""
    cfg = build_tiny_config(*opts, **options)
    torch.manual_seed(0)
    model = build_model(cfg)
    with torch.no_grad():
        for _ in range(3):
            model(make_random_batch(2, 64, 64, cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES))
    return model.eval()


def save_model(path, model, cfg, space):
    save_checkpoint(OutputDirectory(path.parent, "test"), path.name, model, cfg, space)
    return path


def make_random_batch(images, height, width, classes=11, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [
        {
            "image": torch.randint(256, (3, height, width), generator=generator),
            "sem_seg": torch.randint(classes, (height, width), generator=generator),
        }
        for _ in range(images)
    ]


def make_softmax_inputs(images, classes, height, width, margin):
    """Logits that favour the truth by ``margin``, with the labels and validity that losses take."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(classes, (images, 1, height, width), generator=generator)
    valid = (torch.rand(labels.shape, generator=generator) > 0.2).float()
    noise = torch.randn(images, classes, height, width, generator=generator)
    return noise.scatter_add(1, labels, valid * margin), labels, valid


def run_cli(*words):
    main([str(word) for word in words])


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def make_block_map(rng, values, size, side=8):
    """A map of squares with random ``values``."""
    cells = rng.choice(values, [-(-length // side) for length in size])
    return cells.repeat(side, 0).repeat(side, 1)[: size[0], : size[1]]


def make_random_image(rng, size):
    return np.dstack([make_block_map(rng, 256, size) for _ in range(3)]).astype(np.uint8)


def write_cityscapes(root, split, frames=3, size=(64, 128), authors_layout=False, side=8):
    """Returns each frame's label ids by stem. Instances and crowds of all classes occur."""
    rng = np.random.default_rng(len(split))
    extra = split == "train_extra"
    kind = "gtCoarse" if extra else "gtFine"
    images, masks = root / "cityscapes/leftImg8bit", root / "cityscapes" / kind
    if authors_layout:
        archive = "leftImg8bit_trainextra" if extra else "leftImg8bit_trainvaltest"
        images = root / "cityscapes" / archive / "leftImg8bit"
        masks = root / "cityscapes" / (kind if extra else "gtFine_trainvaltest") / kind
    truth = {}
    for index in range(frames):
        city = f"{split.replace('_', '')}{'ab'[index % 2]}"
        stem = f"{city}_{index:06d}_000019"
        ids = truth[stem] = make_block_map(rng, 34, size, side).astype(np.uint8)
        number = make_block_map(rng, 4, size, side)
        instances = np.where((ids >= 24) & (number > 0), ids.astype(int) * 1000 + number - 1, ids)
        save_image(images / split / city / f"{stem}_leftImg8bit.png", make_random_image(rng, size))
        save_image(masks / split / city / f"{stem}_{kind}_labelIds.png", ids)
        save_image(
            masks / split / city / f"{stem}_{kind}_instanceIds.png", instances.astype(np.uint16)
        )
        if extra:
            auto = root / "cityscapes/refinement" / split / city
            save_image(
                auto / f"{stem}_leftImg8bit.png",
                make_block_map(rng, 34, size, side).astype(np.uint8),
            )
            save_image(
                auto / f"{stem}_leftImg8bit_prob.png",
                make_block_map(rng, 256, size).astype(np.uint8),
            )
    return truth


def convert_to_train_ids(label_ids):
    labels = np.full_like(label_ids, 255)
    for train_id, label_id in enumerate(LABEL_IDS.values):
        labels[label_ids == label_id] = train_id
    return labels


def write_bdd100k(root, split, frames=3, size=(72, 128), side=8):
    """The 2020 layout with index masks. Returns each frame's train ids by name."""
    rng = np.random.default_rng(len(split))
    truth = {}
    for index in range(frames):
        name = f"{split}{index:05d}-0a1b2c3d"
        truth[name] = make_block_map(rng, [*range(19), 255], size, side).astype(np.uint8)
        save_image(
            root / "bdd100k/images/10k" / split / f"{name}.jpg", make_random_image(rng, size)
        )
        if split != "test":
            save_image(root / "bdd100k/labels/sem_seg/masks" / split / f"{name}.png", truth[name])
    return truth


def encode_rle_frame(name, labels):
    regions = []
    for label in np.unique(labels[labels != 255]):
        rle = coco_mask.encode(np.asfortranarray(labels == label, np.uint8))
        rle["counts"] = rle["counts"].decode()
        regions.append({"id": str(label), "category": LABEL_IDS.names[label], "rle": rle})
    return {"name": f"{name}.jpg", "labels": regions}


TWO_CLASSES = ["MODEL.SEM_SEG_HEAD.NUM_CLASSES", 2, "MODEL.WEIGHTS", "", "MODEL.DEVICE", "cpu"]


def list_distinct_model_configs():
    """A config for each distinct ``MODEL`` node, found by loading all of them."""
    names = sorted(str(x.relative_to(ROOT / "configs")) for x in ROOT.glob("configs/*/*.yaml"))
    return list({get_config(name, TWO_CLASSES).MODEL.dump(): name for name in names[::-1]}.values())


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_for_file(path, process):
    deadline = time.monotonic() + 200
    while not path.exists():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def limit_file_size(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def read_directory_contents(directory):
    """The files that a user sees under ``directory``, but for the log."""
    files = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    seen = (name for name in files if ".afa_d2" not in name.parts and name.name != "log.txt")
    return {name.as_posix(): (directory / name).read_bytes() for name in seen}


def read_sample(record, ranges=()):
    image, labels = open_sample(record, ranges)
    return image[:, :], labels[:, :]


def read_scores(path):
    """The scores in a ``scores.json``, without what it records beside them."""
    content = json.loads(path.read_text())
    return {key: x for key, x in content.items() if key not in ("image_count", "settings")}


def read_validation_scores(output):
    return read_scores(output / "inference/afa_folder_val/scores.json")


def compute_reference_scores(weights, dataset):
    """mIoU and pixel accuracy from the plain network and NumPy alone."""
    model, pairs = afa_d2.load(weights, ["MODEL.DEVICE", "cpu"]), []
    for image, truth in map(read_sample, load_records(dataset)):
        with torch.no_grad():
            x = torch.tensor(image).permute(2, 0, 1)[None]
            logits = model.network(x, weighted=True)
            if model.cfg.TEST.FLIP:
                logits += model.network(x.flip(3), weighted=True).flip(3)
        labels = logits[0].argmax(0).numpy()
        pairs.append(np.stack([truth, labels])[:, truth != 255])
    truth, labels = np.hstack(pairs)
    ious = [
        np.mean((truth == labels)[(truth == k) | (labels == k)]) for k in np.union1d(truth, labels)
    ]
    return {"mIoU": 100 * np.mean(ious), "pACC": 100 * np.mean(truth == labels)}


def read_dataset_info(directory):
    """Scan a dataset, and raise the errors of all its splits."""
    info = get_dataset_info(resolve_dataset_name(directory, "train"))
    if errors := [line for lines in info.errors.values() for line in lines]:
        raise UserError("\n".join(errors))
    return info


def extract_manifests(error):
    """Return the indented blocks of an error message."""
    return re.findall(r"(?:^    .*\n?)+", str(error), re.MULTILINE)


def read_dataset_labels(directory):
    """Its class names, and each split's labels in the order of the images' names."""
    info = read_dataset_info(directory)
    by_name = itemgetter("file_name")
    splits = {split: sorted(x, key=by_name) for split, x in info.records.items() if x}
    return list(info.label_space.names), {s: list(map(read_labels, x)) for s, x in splits.items()}


def read_labels_by_stem(directory):
    """The class name of each pixel of each image, over all splits."""
    info = read_dataset_info(directory)
    names = np.array([*info.label_space.names, ""])
    records = (record for records in info.records.values() for record in records)
    return {
        Path(x["file_name"]).stem: names[np.minimum(read_labels(x), len(names) - 1)]
        for x in records
    }


def write_geotiff(path, pixels, nodata=None):
    """(H, W, bands), half a metre a pixel in UTM zone 33."""
    path.parent.mkdir(parents=True, exist_ok=True)
    shape = dict(zip(("height", "width", "count"), pixels.shape, strict=True))
    place = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 5e5, 0, -0.5, 4e6)}
    with rasterio.open(path, "w", dtype=pixels.dtype, nodata=nodata, **shape, **place) as file:
        file.write(pixels.transpose(2, 0, 1))
    return path


def write_video(path, frames, rate=25):
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", rate, {"crf": "10"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        for frame in frames:
            file.mux(
                stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24"))
            )
        file.mux(stream.encode())
    return path
