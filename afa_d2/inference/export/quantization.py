"""Static INT8 quantization of an exported network's convolutions, subject to speed and accuracy."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ..backends.onnx import NETWORK_INPUT_NAME, build_onnx_predictor
from ..predictor import Predictor
from .onnx import OnnxExporter

logger = logging.getLogger(__name__)

MAX_MIOU_DROP = 0.5  # percentage points
MIN_SPEEDUP = 1.05
# Activations outside the calibrated range are clipped, so darker and brighter copies are included.
_CALIBRATION_GAINS = (0.75, 1.0, 1.25)
# Calibration keeps all activations of an image in memory, so large images are center-cropped.
_MAX_CALIBRATION_SIZE = (512, 512)
_TIMING_REPEATS = 7


class _Candidate(NamedTuple):
    """A set of convolutions to quantize."""

    description: str
    node_names: list[str]


def select_quantized_model(
    exporter: OnnxExporter,
    calibration_images: Sequence[np.ndarray],
    compute_miou: Callable[[Predictor], float],
) -> bytes:
    """Return the first INT8 candidate with speedup >= `MIN_SPEEDUP` and drop <= `MAX_MIOU_DROP`.

    Args:
        exporter: the traced float32 model, which is returned if no candidate qualifies.
        calibration_images: (H, W, C) arrays.
        compute_miou: evaluates a predictor on held-out images, in percent.

    Returns:
        The bytes of the ONNX file.
    """
    float_content = exporter.serialize()
    float_predictor = build_onnx_predictor(float_content)
    float_miou = compute_miou(float_predictor)
    backend = float_predictor.model
    crop_size = backend.fixed_size or _MAX_CALIBRATION_SIZE
    crops = [
        center_crop(float_predictor.preprocess_images(image[None])[0], crop_size)
        for image in calibration_images
    ]
    calibration_inputs = [
        backend.build_network_input((crop * gain).clip(0, 255))
        for crop in crops
        for gain in _CALIBRATION_GAINS
    ]
    for candidate in _iterate_candidates(exporter.network):
        network = _quantize_network(exporter.network, candidate.node_names, calibration_inputs)
        int8_content = exporter.serialize(network)
        int8_predictor = build_onnx_predictor(int8_content)
        speedup = _measure_speedup(int8_predictor, float_predictor, crops[0])
        miou_drop = float_miou - compute_miou(int8_predictor)
        logger.info(
            "With %s in INT8, %s is %.2f times as fast, and mIoU changes by %+.2f.",
            candidate.description,
            backend.runtime,
            speedup,
            -miou_drop,
        )
        if speedup >= MIN_SPEEDUP and miou_drop <= MAX_MIOU_DROP:
            return int8_content
    logger.warning(
        "No INT8 candidate has a speedup >= %g with an mIoU drop <= %g on this CPU, so the model "
        "stays float32.",
        MIN_SPEEDUP,
        MAX_MIOU_DROP,
    )
    return float_content


def center_crop(image: Any, max_size: Sequence[int]) -> np.ndarray:
    """Return a copy of the center of an image.

    Args:
        image: (H, W, ...).
        max_size: the crop's (height, width). A shorter axis is not padded.
    """
    height, width = image.shape[:2]
    max_height, max_width = max_size
    top = max(height - max_height, 0) // 2
    left = max(width - max_width, 0) // 2
    return image[top : top + max_height, left : left + max_width].copy()


def _iterate_candidates(network: Any) -> Iterator[_Candidate]:
    """Yield decreasing sets, first dropping the convolutions that lose most and gain least."""
    initializer_shapes = {tensor.name: tensor.dims for tensor in network.graph.initializer}
    # (out channels, in channels per group, kernel height, kernel width) by node name.
    weight_shapes = {
        node.name: initializer_shapes[node.input[1]]
        for node in network.graph.node
        if node.op_type == "Conv" and node.input[1] in initializer_shapes
    }
    all_names = list(weight_shapes)
    inner_names = [name for name in all_names[1:-1] if weight_shapes[name][1] > 1]
    spatial_names = [name for name in inner_names if weight_shapes[name][2] > 1]
    candidates = [
        _Candidate("all convolutions", all_names),
        _Candidate("all but the first, the last and the depthwise convolutions", inner_names),
        _Candidate("only those of them with kernel size > 1", spatial_names),
    ]
    previous_names: list[str] = []
    for candidate in candidates:
        if candidate.node_names and candidate.node_names != previous_names:
            previous_names = candidate.node_names
            yield candidate


def _quantize_network(
    network: Any, node_names: list[str], calibration_inputs: Sequence[np.ndarray]
) -> Any:
    import onnx
    from onnxruntime.quantization import QuantType, quantize_static

    feeds = ({NETWORK_INPUT_NAME: pixels} for pixels in calibration_inputs)
    calibration_reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    with tempfile.TemporaryDirectory() as directory:
        float_path = Path(directory, "float.onnx")
        int8_path = Path(directory, "int8.onnx")
        onnx.save(network, float_path)
        # quantize_static warns that the graph should be simplified, which the exporter has done.
        logging.disable(logging.WARNING)
        try:
            quantize_static(
                float_path,
                int8_path,
                calibration_reader,
                op_types_to_quantize=["Conv"],
                nodes_to_quantize=node_names,
                per_channel=True,
                # On x86 CPUs without VNNI, products with full 8-bit weights saturate.
                reduce_range=True,
                activation_type=QuantType.QUInt8,
            )
        finally:
            logging.disable(logging.NOTSET)
        return onnx.load(int8_path)


def _measure_speedup(candidate: Predictor, baseline: Predictor, image: np.ndarray) -> float:
    """Return the ratio of minimum latencies. Runs alternate, to be robust to background load."""

    def measure_latency(predictor: Predictor) -> float:
        start = time.perf_counter()
        predictor.backend.predict_logits(image[None])
        return time.perf_counter() - start

    baseline_latencies = []
    candidate_latencies = []
    for _ in range(_TIMING_REPEATS):
        baseline_latencies.append(measure_latency(baseline))
        candidate_latencies.append(measure_latency(candidate))
    return min(baseline_latencies) / min(candidate_latencies)
