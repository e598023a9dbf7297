"""Loading a registered dataset's records, with the fields that the readers require."""

from collections.abc import Sequence

from ..utils.errors import UserError
from .catalog import Record, get_label_space, get_records
from .file_matching import assign_image_names
from .label_space import LabelSpace
from .mask_encoding import detect_encodings
from .readers.labels import get_image_path
from .scan import scan_records


def load_records(name: str) -> list[Record]:
    """Return the records of dataset ``name``, each with "label_space", "name" and "image_id".

    Every rank must call this, since the ranks may scan the masks together.
    """
    label_space = get_label_space(name)
    records = get_records(name)
    if not records:
        raise UserError(f"The dataset {name} contains no images.")
    mask_paths = [str(record["sem_seg_file_name"]) for record in filter(_needs_encoding, records)]
    if mask_paths and not label_space.rules:
        label_space = detect_mask_encoding(mask_paths, label_space)
    image_names = assign_image_names([get_image_path(record) for record in records])
    return [
        {"image_id": image_name, "label_space": label_space, **record, "name": image_name}
        for record, image_name in zip(records, image_names, strict=True)
    ]


def detect_mask_encoding(mask_paths: Sequence[str], label_space: LabelSpace) -> LabelSpace:
    """Return ``label_space`` with the encoding that the masks use.

    Args:
        mask_paths: all mask files of the dataset.
        label_space: the dataset's classes.
    """
    records = [{"sem_seg_file_name": path} for path in mask_paths]
    masks = [scan.mask for scan in scan_records(records, "Reading masks") if scan.mask]
    return detect_encodings(masks, label_space)


def _needs_encoding(record: Record) -> bool:
    """Return whether the record's mask is decoded with the dataset's label space."""
    has_decoder = "read_labels" in record or "label_space" in record
    return "sem_seg_file_name" in record and not has_decoder
