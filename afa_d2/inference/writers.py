"""The names and the encoding of the output files for one image."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from .. import __version__
from ..data.readers.masks import encode_mask
from ..utils.errors import UserError
from ..utils.file_io import compute_digest
from ..utils.option_checks import reject_option
from ..visualization.drawing import encode_image
from .annotation_export import list_export_paths
from .backends.onnx import OnnxBackend
from .logits import CONFIDENCE_SCALE
from .predictor import Predictor
from .results import Result

# Subdirectories of the output directory. Masks are at its top level.
MASK_DIRECTORY = ""
CONFIDENCE_DIRECTORY = "confidence"
ATTENTION_DIRECTORY = "attention"
MAT_DIRECTORY = "mats"
OVERLAY_DIRECTORY = "overlays"
# In the order in which the files are written.
SUFFIX_BY_DIRECTORY = {
    CONFIDENCE_DIRECTORY: ".png",
    ATTENTION_DIRECTORY: ".png",
    MAT_DIRECTORY: ".mat",
    MASK_DIRECTORY: ".png",
}
_RASTER_SUFFIX_BY_DIRECTORY = {CONFIDENCE_DIRECTORY: ".tif", MASK_DIRECTORY: ".tif"}
# A marker file that exists in the output directory until every input has been processed.
UNFINISHED_MARKER_NAME = "UNFINISHED.txt"
_NMS_RADIUS = 2
_DEFAULT_THRESHOLD = 0.5


def list_possible_output_paths(name: str) -> list[Path]:
    """Return the paths, except the overlay, that any options could write for the image ``name``."""
    entries = [*SUFFIX_BY_DIRECTORY.items(), *_RASTER_SUFFIX_BY_DIRECTORY.items()]
    paths = [Path(directory, name + suffix) for directory, suffix in entries]
    return paths + list_export_paths(name)


@dataclass
class PredictionWriter:
    """Names and encodes the mask or boundary map of a result, and its optional outputs.

    Attributes:
        predictor: produces the results.
        confidence: also save the confidence map.
        attention: also save the attention maps.
        boundaries: "soft" probabilities (the default), "thin" ones after non-maximum suppression,
            or "binary" lines one pixel wide where those reach ``threshold``.
        threshold: in (0, 1], for "binary". The default is 0.5.
        mat: also save the soft map as the variable ``img`` of a MAT-file, for the MATLAB tools.
    """

    predictor: Predictor
    confidence: bool = False
    attention: bool = False
    boundaries: str | None = None
    threshold: float | None = None
    mat: bool = False

    def __post_init__(self) -> None:
        if self.attention and isinstance(self.predictor.model, OnnxBackend):
            raise UserError("An exported model has no attention maps. Pass its checkpoint.")
        if self.predictor.task == "sem_seg":
            self._check_segmentation_options()
        else:
            self._check_boundary_options()

    def compute_digest(self) -> str:
        """Hash everything that the content of an output file depends on, except the input."""
        # The version invalidates outputs after an upgrade, which may decode images differently.
        return compute_digest(
            [
                __version__,
                self.predictor.compute_digest(),
                self.boundaries or "soft",
                self.threshold or _DEFAULT_THRESHOLD,
            ]
        )

    def list_paths(self, name: str, is_raster: bool = False) -> list[Path]:
        """Return the relative paths of the files that `encode` yields. The mask is last.

        Args:
            name: the outputs' path without a suffix.
            is_raster: whether the mask and the confidence are GeoTIFFs.
        """
        is_enabled = {
            CONFIDENCE_DIRECTORY: self.confidence,
            ATTENTION_DIRECTORY: self.attention,
            MAT_DIRECTORY: self.mat,
            MASK_DIRECTORY: True,
        }
        suffixes = SUFFIX_BY_DIRECTORY
        if is_raster:
            suffixes = suffixes | _RASTER_SUFFIX_BY_DIRECTORY
        return [
            Path(directory, name + suffix)
            for directory, suffix in suffixes.items()
            if is_enabled[directory]
        ]

    def draw_attention(self, image: np.ndarray) -> np.ndarray | None:
        """Draw the attention maps of an (H, W, C) image, or return None if they are disabled."""
        if not self.attention:
            return None
        from .attention_maps import draw_attention_maps  # imports PyTorch

        return draw_attention_maps(self.predictor, image)

    def encode(self, result: Result, attention_maps: np.ndarray | None) -> Iterator[bytes]:
        """Yield the content of each file of `list_paths`.

        Args:
            result: the prediction for one image.
            attention_maps: from `draw_attention`.
        """
        if self.confidence:
            scale = 255 / CONFIDENCE_SCALE
            confidence = cv2.convertScaleAbs(result.quantized_confidence, alpha=scale)
            yield encode_image(confidence, "PNG")
        if attention_maps is not None:
            yield encode_image(attention_maps, "PNG")
        if self.mat:
            from scipy.io import savemat  # slow to import

            buffer = io.BytesIO()
            savemat(buffer, {"img": result.boundary})
            yield buffer.getvalue()
        if result.boundary is None:
            yield encode_mask(result.labels, result.label_space)
        else:
            yield encode_image(self._postprocess_boundaries(result.boundary), "PNG")

    def read_result(self, mask_path: Path, image: np.ndarray) -> Result:
        """Rebuild enough of a result to draw its overlay.

        Args:
            mask_path: the saved mask or boundary map.
            image: the (H, W, 3) uint8 RGB input.
        """
        with Image.open(mask_path) as mask:
            values = np.asarray(mask)
        boundary = values / np.float32(255) if self.predictor.task == "boundary" else None
        return Result(image, values, self.predictor.label_space, boundary)

    def _check_segmentation_options(self) -> None:
        boundary_options = {
            "--boundaries": self.boundaries is not None,
            "--threshold": self.threshold is not None,
            "--mat": self.mat,
        }
        for option, is_set in boundary_options.items():
            if is_set:
                reject_option(option, "it needs a boundary model, and this is a segmentation model")

    def _check_boundary_options(self) -> None:
        if self.confidence:
            reject_option("--confidence", "a boundary map already holds probabilities")
        if self.threshold is None:
            return
        if not 0 < self.threshold <= 1:
            raise UserError(f"--threshold is {self.threshold}. Pass a value in (0, 1].")
        if self.boundaries != "binary":
            reject_option("--threshold", "only --boundaries binary is thresholded")

    def _postprocess_boundaries(self, probabilities: np.ndarray) -> np.ndarray:
        """Convert (H, W) edge probabilities to the uint8 map that ``boundaries`` selects."""
        if self.boundaries in (None, "soft"):
            return cv2.convertScaleAbs(probabilities, alpha=255)
        from .edge_nms import suppress_non_maxima  # SciPy is slow to import

        suppressed = suppress_non_maxima(probabilities, _NMS_RADIUS)
        if self.boundaries == "thin":
            return suppressed
        from .thinning import thin_edges  # Numba is slow to import

        is_edge = suppressed >= 255 * (self.threshold or _DEFAULT_THRESHOLD)
        return thin_edges(is_edge) * np.uint8(255)
