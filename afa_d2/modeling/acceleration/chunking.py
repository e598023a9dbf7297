"""Running local layers on a few rows at a time, so that their wide maps never exist whole."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from ...layers import BatchNorm, resize
from ...layers.fusion import Gate
from ..heads import HeadOutput, OCRHead
from .kernels import lean_gate

# Elements in a strip of the widest map: cache-sized on a CPU, enough to fill a GPU.
_CPU_ELEMENTS = 1 << 21
_GPU_ELEMENTS = 1 << 27
# Strips are at least this many halos high, which bounds the share of rows computed twice.
_ROWS_PER_HALO = 32


def gate(module: Gate, low: Tensor, high: Tensor, spatial: Tensor, channel: Tensor) -> Tensor:
    def of_rows(rows: slice) -> Tensor:
        return lean_gate(module, *(x[:, :, rows] for x in (low, high, spatial)), channel)

    return _joined(of_rows, _strips(low, low.shape[1]), low.shape[2])


def score_layers(layers: nn.Sequential, width: int, x: Tensor) -> Tensor:
    """The layers of a `SpatialScore`, which look two rows up and down."""

    def of_rows(rows: slice) -> Tensor:
        top = max(rows.start - 2, 0)
        return layers(x[:, :, top : rows.stop + 2])[:, :, rows.start - top : rows.stop - top]

    if not isinstance(layers[0].norm, BatchNorm):  # other norms look at the whole map
        return layers(x)
    return _joined(of_rows, _strips(x, width, halo=2), x.shape[2])


def ocr_head(head: OCRHead, x: Tensor, feature_size: Sequence[int] | None = None) -> HeadOutput:
    if not isinstance(head.pixels.norm, BatchNorm):
        return head(x, feature_size)
    height = x.shape[2]
    new_height = feature_size[0] if feature_size else height
    pixels, coarse_logits = head.pixels(x), head.coarse(x)
    classes = head.context.compute_keys_and_values(pixels, coarse_logits)
    # Shrinking reads nothing beyond a strip that turns into whole rows; enlarging does.
    multiple = height // math.gcd(height, new_height) if new_height <= height else height
    strips, logits = _strips(x, head.output_shape.channels, multiple=multiple), []

    def of_rows(rows: slice) -> Tensor:
        features = head.context.attend(pixels[:, :, rows], *classes)
        logits.append(head.classifier(features))
        if not feature_size:
            return logits.pop()
        return resize(features, (features.shape[2] * new_height // height, feature_size[1]))

    joined = _joined(of_rows, strips, new_height)
    if not feature_size:
        return HeadOutput(joined, None, coarse_logits)
    return HeadOutput(torch.cat(logits, 2), joined, coarse_logits)


def _strips(x: Tensor, width: int, halo: int = 0, multiple: int = 1) -> list[slice]:
    """Ranges that cover the rows of (N, C, H, W), sized for maps of ``width`` channels."""
    height, elements = x.shape[2], _CPU_ELEMENTS if x.is_cpu else _GPU_ELEMENTS
    rows = max(elements // (len(x) * width * x.shape[3]), halo * _ROWS_PER_HALO, 1)
    rows += -rows % multiple
    return [slice(top, min(top + rows, height)) for top in range(0, height, rows)]


def _joined(of_rows: Callable[[slice], Tensor], strips: list[slice], height: int) -> Tensor:
    """Stack the strips into a map of ``height`` rows, without holding all of them."""
    first = of_rows(strips[0])
    if len(strips) == 1:
        return first
    batch, channels, top, width = first.shape
    joined = first.new_empty(batch, height, width, channels).permute(0, 3, 1, 2)
    joined[:, :, :top] = first
    for strip in map(of_rows, strips[1:]):
        joined[:, :, top : top + strip.shape[2]] = strip
        top += strip.shape[2]
    return joined
