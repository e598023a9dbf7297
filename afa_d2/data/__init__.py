"""Datasets, image and mask readers, augmentation, sampling and data loaders."""

from typing import TYPE_CHECKING, Any

from . import datasets
from .catalog import Record, get_label_space
from .label_space import LabelSpace
from .readers.images import read_image
from .readers.labels import read_instance_ids, read_labels
from .readers.samples import read_record_image
from .records import load_records

if TYPE_CHECKING:
    from .build import build_test_loader, build_train_loader

__all__ = [
    "LabelSpace",
    "Record",
    "build_test_loader",
    "build_train_loader",
    "datasets",
    "get_label_space",
    "load_records",
    "read_image",
    "read_instance_ids",
    "read_labels",
    "read_record_image",
]


def __getattr__(name: str) -> Any:
    """Import the data loaders on first use, since only they need PyTorch."""
    if name not in ("build_test_loader", "build_train_loader"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import build

    return getattr(build, name)
