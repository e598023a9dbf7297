"""Records for unlabelled images and video frames, which only the teacher supervises."""

import math
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from ..data.catalog import Record
from ..data.file_matching import walk_files
from ..data.formats.registration import get_dataset_info
from ..data.label_space import LabelSpace
from ..data.readers.images import IMAGE_SUFFIXES
from ..data.readers.labels import get_image_path
from ..data.readers.video import VIDEO_SUFFIXES, VideoReader, is_video
from ..data.records import load_records
from ..utils.errors import UserError
from ..visualization.drawing import downsample

# Frames that are closer in time than this are near-duplicates.
_MIN_FRAME_INTERVAL_SECONDS = 0.5
# Frames are kept in memory as JPEGs, so their number, over all videos, and their size are limited.
_MAX_FRAME_COUNT = 2000
_MAX_FRAME_SIZE = 4096


def load_unlabeled_records(
    path: Path, label_space: LabelSpace, excluded_datasets: Sequence[str]
) -> list[Record]:
    """Return a record for each image and each sampled video frame.

    Args:
        path: an image, a video, or a directory to search recursively.
        label_space: of the training set.
        excluded_datasets: datasets whose files are skipped, with all splits of a dataset directory.
            This keeps evaluation images out of training, and masks from being read as images.
    """
    if not path.exists():
        raise UserError(
            f"DISTILL.UNLABELLED {path} does not exist. Pass a directory of images or videos."
        )
    candidates = walk_files(path, IMAGE_SUFFIXES | VIDEO_SUFFIXES) if path.is_dir() else [path]
    excluded_paths = set(map(os.path.realpath, _iterate_dataset_files(excluded_datasets)))
    files = [file for file in candidates if os.path.realpath(file) not in excluded_paths]
    if not files:
        raise UserError(
            f"DISTILL.UNLABELLED {path} contains no images or videos outside the dataset. Pass a "
            "directory of other images or videos."
        )
    videos = list(filter(is_video, files))
    records: list[Record] = [{"file_name": str(file)} for file in files if not is_video(file)]
    for video in videos:
        records += _sample_frames(video, max_count=math.ceil(_MAX_FRAME_COUNT / len(videos)))
    return [record | {"label_space": label_space} for record in records]


def _iterate_dataset_files(dataset_names: Sequence[str]) -> Iterator[str]:
    for name in dataset_names:
        dataset_info = get_dataset_info(name)
        splits = dataset_info.records.values() if dataset_info else [load_records(name)]
        for records in splits:
            for record in records:
                yield get_image_path(record)
                yield str(record.get("sem_seg_file_name", ""))
                yield from record.get("extra_file_names", ())


def _sample_frames(path: Path, max_count: int) -> list[Record]:
    """Sample evenly in one pass, doubling the stride whenever ``max_count`` is exceeded."""
    records: list[Record] = []
    with VideoReader(path) as video:
        stride = max(round(video.frame_rate * _MIN_FRAME_INTERVAL_SECONDS), 1)
        for index, (frame, _) in enumerate(video):
            if index % stride == 0:
                _, jpeg = cv2.imencode(".jpg", downsample(frame, _MAX_FRAME_SIZE))
                read_image = partial(_decode_frame, jpeg)
                records.append({"file_name": f"{path}#{index}", "read_image": read_image})
            if len(records) > max_count:
                records = records[::2]
                stride *= 2
    return records


def _decode_frame(jpeg: np.ndarray, record: Record) -> np.ndarray:
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))
