"""Input images for an ensemble member (``--partner``): another modality of each image, e.g. HHA."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from ..data import read_image
from ..data.file_matching import match_files
from ..data.readers.images import mask_missing_pixels
from ..utils.errors import UserError, format_truncated_list
from .predictor import Predictor

PathType = TypeVar("PathType", str, Path)


def match_ensemble_files(
    image_paths: Sequence[PathType], candidate_paths: Iterable[Path], source_name: object
) -> dict[PathType, Path]:
    """Map each image to the ensemble member's file with a matching name.

    Args:
        image_paths: the primary model's inputs.
        candidate_paths: the files to match them with.
        source_name: the directory or dataset of ``candidate_paths``, for the error message.
    """
    pairs = list(zip(image_paths, match_files(image_paths, candidate_paths), strict=True))
    unmatched = [image_path for image_path, match in pairs if match is None]
    if unmatched:
        raise UserError(
            f"{source_name} has no image named like {format_truncated_list(unmatched)}."
        )
    return {image_path: match for image_path, match in pairs if match}


def append_ensemble_image(image: np.ndarray, path: Path | None, predictor: Predictor) -> np.ndarray:
    """Concatenate the ensemble member's channels to an image.

    Args:
        image: (H, W, C), the primary model's input. The result keeps its no-data mask.
        path: the ensemble member's input file.
        predictor: without an ensemble member, or without ``path``, ``image`` is returned as it is.
    """
    if path is None or predictor.ensemble_member is None:
        return image
    member_image = read_image(path, predictor.ensemble_member.ranges)
    if member_image.shape[:2] != image.shape[:2]:
        raise UserError(
            f"{path} has size {member_image.shape[:2]}, but the image that it is paired with has "
            f"size {image.shape[:2]}. Resize them to the same size."
        )
    channels = np.dstack([np.asarray(image), np.asarray(member_image)])
    is_missing = np.ma.getmaskarray(image).all(2)
    return mask_missing_pixels(channels, is_missing)
