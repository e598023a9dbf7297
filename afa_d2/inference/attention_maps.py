"""Attention map visualization: AFA's Figures 4 and 5, and BPNet's supplementary Figures 1 to 3."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.dataset_mapper import convert_to_tensor
from ..data.readers.images import convert_to_rgb
from ..layers import Probe, SpatialAttention, resize
from ..modeling import MultiScaleSegmentor, accelerate
from ..utils.errors import UserError
from ..visualization.drawing import downsample, draw_contact_sheet
from .predictor import Predictor

_MAX_INPUT_SIZE = 2048
_MAX_PANEL_SIZE = 512


@torch.no_grad()
def draw_attention_maps(predictor: Predictor, image: np.ndarray) -> np.ndarray:
    """Draw the image, each scale's fusion weight, each spatial attention and each `Probe`.

    White is 1 and black is 0. In a binary fusion node, white selects the shallow input. A feature
    map is drawn as the min-max normalized L2 norm of each pixel's feature vector.

    Args:
        predictor: of a `MultiScaleSegmentor`.
        image: (H, W, C) in the model's input units.

    Returns:
        An (h, w, 3) uint8 RGB grid of titled panels.
    """
    model = predictor.model
    if not isinstance(model, MultiScaleSegmentor):
        raise UserError(f"--attention needs a MultiScaleSegmentor, got {type(model).__name__}.")
    network = model.network
    bands = np.moveaxis(predictor.rescale_channels(image), 2, 0)
    image = np.dstack([downsample(band, _MAX_INPUT_SIZE) for band in bands])
    test_scales = predictor.cfg.TEST.SCALES
    scales = sorted(set(test_scales if len(test_scales) > 1 else model.train_scales))
    pixels = convert_to_tensor(image[None], predictor.cfg.INPUT.FORMAT).to(model.device)
    padded_input = network.preprocess_images(pixels, scales)

    rgb_panel = downsample(convert_to_rgb(image), _MAX_PANEL_SIZE)
    height, width = rgb_panel.shape[:2]
    # A map covers the padded input, so it is resized to a padded panel and then cropped.
    padded_size = [height, width]
    if not network.stretch:
        padding_factors = np.divide(padded_input.shape[2:], image.shape[:2])
        padded_size = np.rint(np.multiply(padded_size, padding_factors)).astype(int).tolist()
    panels = [("image", rgb_panel)]

    def add_panel(title: str, weights: Tensor) -> None:
        cropped = resize(weights.float(), padded_size)[0, 0, :height, :width]
        grayscale = cropped.mul(255).round().byte()
        panels.append((title, grayscale[..., None].expand(height, width, 3).cpu().numpy()))

    def run_network(scales: list[float], weighted: bool) -> list[Any]:
        with model.autocast(model.compute_dtype):
            accelerated = accelerate(network)
            return list(accelerated.forward_scales(padded_input, scales, padded_size, weighted))

    def record_output(title: str, module: Any, inputs: Any, output: Tensor) -> None:
        is_attention_map = output.shape[1] == 1
        add_panel(title, output if is_attention_map else _compute_normalized_magnitude(output))

    if len(scales) > 1 and network.scale_fusion:
        for scale_output in run_network(scales, weighted=True):
            add_panel(f"weight of scale {scale_output.scale:g}", scale_output.weight)
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, SpatialAttention | Probe):
                hook = partial(record_output, name.removesuffix(".spatial"))
                hooks.enter_context(module.register_forward_hook(hook))
        run_network([1.0], weighted=False)
    return draw_contact_sheet(panels)


def _compute_normalized_magnitude(features: Tensor) -> Tensor:
    """Map (N, C, H, W) features to their (N, 1, H, W) L2 norms, min-max normalized to [0, 1]."""
    magnitude = features.float().norm(dim=1, keepdim=True)
    magnitude -= magnitude.min()
    return magnitude / magnitude.max().clamp(min=1e-12)
