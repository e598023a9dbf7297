"""Comparison of an exported graph with the PyTorch model, at sizes other than the traced one."""

import logging
from collections.abc import Callable

import numpy as np
import torch

from ...utils.errors import UserError
from ..predictor import Predictor
from .graph import ExportGraph

logger = logging.getLogger(__name__)

_TEST_SIZES = ((150, 205), (97, 530))
# The norm of the difference, relative to the norm of the expected output.
_RELATIVE_TOLERANCE = 2e-3
# The root mean square difference in 0-255. The predictor rounds pixels, and the graph does not.
_RESIZING_TOLERANCE = 2.0


def check_graph(
    graph: ExportGraph, run_exported: Callable[[np.ndarray], np.ndarray], runtime: str
) -> None:
    """Compare an exported graph with the eager one, and its resizing with the predictor's.

    These are separate checks, since a briefly trained network amplifies the rounding of resized
    pixels.

    Args:
        graph: the eager module.
        run_exported: maps the exported graph's input to its output.
        runtime: identifies ``run_exported`` in messages.
    """
    predictor = graph.predictor
    for images in _generate_test_batches(graph):
        inputs = graph.convert_to_input(images)
        with torch.no_grad():
            expected = graph(torch.from_numpy(inputs)).numpy()
            pixels = graph.prepare(torch.from_numpy(inputs)).numpy()
        _check_resizing(pixels, predictor, images)
        actual = run_exported(inputs)
        if graph.options.labels:  # compare the labels' logits, so that ties do not count as errors
            logits = predictor.predict_upsampled_logits(images).numpy()
            expected = _gather_logits(logits, expected)
            actual = _gather_logits(logits, actual)
        _check_close(actual, expected, runtime)


def check_predictor(graph: ExportGraph, exported_predictor: Predictor, runtime: str) -> None:
    """Compare the predictor of an exported file with the PyTorch predictor.

    Args:
        graph: the eager module.
        exported_predictor: loaded from the exported file.
        runtime: identifies ``exported_predictor`` in messages.
    """
    for images in _generate_test_batches(graph):
        expected = graph.predictor.predict_upsampled_logits(images).numpy()
        _check_close(exported_predictor.predict_upsampled_logits(images), expected, runtime)


def _generate_test_batches(graph: ExportGraph) -> list[np.ndarray]:
    first_size, second_size = _TEST_SIZES
    batches = [
        graph.generate_example_images(first_size, image_count=3 if graph.options.batch else 1)
    ]
    if not graph.options.size:
        batches.append(graph.generate_example_images(second_size, image_count=1))
    return batches


def _gather_logits(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the (N, 1, H, W) entries of (N, K, H, W) ``logits`` at the class ``labels``."""
    image_count, _, height, width = logits.shape
    indices = labels.reshape(image_count, 1, height, width).astype(int)
    return np.take_along_axis(logits, indices, 1)


def _check_resizing(pixels: np.ndarray, predictor: Predictor, images: np.ndarray) -> None:
    """Compare the graph's (N, C, h, w) ``pixels`` with the predictor's preprocessed ``images``."""
    expected = np.moveaxis(predictor.preprocess_images(images), 3, 1)
    error = np.inf
    if pixels.shape == expected.shape:
        error = np.sqrt(np.mean(np.square(pixels - expected)))
    if not error < _RESIZING_TOLERANCE:
        raise UserError(
            f"The graph resizes a {images.shape[1:3]} image to {pixels.shape[2:]}, and the "
            f"predictor to {expected.shape[2:]}. They differ by {error:.1f} of 255, above "
            f"{_RESIZING_TOLERANCE}, so nothing was written. Pass INPUT.MIN_SIZE_TEST 0 to export "
            "without resizing."
        )


def _check_close(actual: np.ndarray, expected: np.ndarray, runtime: str) -> None:
    error = np.linalg.norm(actual.reshape(expected.shape) - expected) / np.linalg.norm(expected)
    size = "×".join(map(str, expected.shape[-2:]))
    if not error < _RELATIVE_TOLERANCE:
        raise UserError(
            f"At {size} {runtime} differs from PyTorch by a relative error of {error:.1e}, above "
            f"{_RELATIVE_TOLERANCE:.0e}, so nothing was written. The trunk may not support a "
            "dynamic input size; pass --size."
        )
    logger.info("At %s %s is within %.1e of PyTorch.", size, runtime, error)
