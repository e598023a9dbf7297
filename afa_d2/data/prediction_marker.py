"""Marking annotation files as predictions, so that unedited ones are recognized as labels."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from ..utils.errors import format_truncated_list
from ..utils.file_io import compute_digest

# A top-level key in JSON files, which labelme preserves, and a metadata tag in masks.
PREDICTION_KEY = "afa_d2_prediction"


def mark_prediction(content: dict[str, Any], field_name: str) -> dict[str, Any]:
    """Return ``content`` with the digest of its annotations.

    Args:
        content: of a JSON file.
        field_name: the key of the annotations.
    """
    return content | {PREDICTION_KEY: compute_digest([json.dumps(content[field_name]).encode()])}


def is_unedited_prediction(content: Any, field_name: str) -> bool:
    """Return whether the annotations are still those that `mark_prediction` was given.

    Args:
        content, field_name: as for `mark_prediction`.
    """
    is_marked = isinstance(content, dict) and {PREDICTION_KEY, field_name} <= content.keys()
    return is_marked and mark_prediction(content, field_name) == content


def describe_predicted_labels(records: Collection[Mapping[str, Any]], split: str) -> str:
    """Return a warning if some labels are unedited predictions, or else an empty string.

    Args:
        records: those with such labels have "is_prediction".
        split: names them in the message.
    """
    paths = [record["sem_seg_file_name"] for record in records if "is_prediction" in record]
    if not paths:
        return ""
    return (
        f"The labels of {len(paths)} of the {len(records)} {split} images are unedited predictions "
        f"of `afa-d2 predict`: {format_truncated_list(dict.fromkeys(paths))}. Training on them "
        "repeats a model's errors, and scores against them are inflated. Correct or remove them."
    )
