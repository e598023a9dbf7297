"""The network: backbone, neck and head at each scale, fused into one tensor of logits."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers import render_weight, resize
from .criterion import ScaleOutput
from .heads import Head
from .necks import Neck
from .scale_fusion import ScaleFusion

# The authors resize images to a multiple of these, and their checkpoints expect it.
_TRAIN_STRETCH_DIVISIBILITY = 64
_TEST_STRETCH_DIVISIBILITY = 128
# Scales are applied as fractions with this denominator: an exported graph needs integer arithmetic.
_SCALE_DENOMINATOR = 252_000


class Normalise(nn.Module):
    """(N, C, H, W) in 0-255 → zero mean and unit standard deviation."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """
        Args:
            mean, std: C values each, in 0-255.
        """
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean).float().view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std).float().view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class Segmentor(nn.Module):
    """(N, C, H, W) images in 0-255, of any size → (N, K, H, W) float32 logits.

    A plain module: all state is in its submodules, and `accelerate` applies the optimizations.
    """

    def __init__(
        self,
        *,
        backbone: nn.Module,
        neck: Neck,
        sem_seg_head: Head,
        pixel_mean: Sequence[float],
        pixel_std: Sequence[float],
        scale_fusion: ScaleFusion | None = None,
        stage_heads: Sequence[nn.Module] = (),
        feature_head: nn.Module | None = None,
        scales: Sequence[float] = (1.0,),
        size_divisibility: int = 32,
        stretch: bool = False,
    ) -> None:
        """
        Args:
            backbone: maps normalized images to feature maps by name.
            neck: aggregates the feature maps.
            sem_seg_head: classifies the neck's output.
            pixel_mean, pixel_std: C values each, in 0-255.
            scale_fusion: weights the scales; None gives all the same weight.
            stage_heads: auxiliary heads for training, one for each of the neck's stages, or none.
            feature_head: projects the backbone's feature maps for distillation.
            scales: the image scales whose predictions are fused.
            size_divisibility: the backbone and the neck need H and W to be multiples of this.
            stretch: resize images to a valid size, as the authors do, instead of padding them.
        """
        super().__init__()
        self.normalise = Normalise(pixel_mean, pixel_std)
        self.backbone = backbone
        self.neck = neck
        self.sem_seg_head = sem_seg_head
        self.scale_fusion = scale_fusion
        self.stage_heads: Any = nn.ModuleList(stage_heads)
        self.feature_head = feature_head
        self.scales = sorted(set(scales))
        self.size_divisibility = size_divisibility
        self.stretch = stretch

    def forward(
        self,
        images: Tensor,
        size: Sequence[int] | None = None,
        scales: Sequence[float] | None = None,
        weighted: bool = False,
    ) -> Tensor:
        """
        Args:
            images: (N, C, H, W), in 0-255.
            size: the output's height and width; by default (H, W).
            scales: in ascending order; by default ``self.scales``.
            weighted: apply the scale fusion's weight even to a single scale. This positive factor
                per pixel changes no label, but it affects an average of several outputs.

        Returns:
            (N, K, *size) float32 logits.
        """
        scales = scales or self.scales
        size = size or images.shape[2:]
        weighted = len(scales) > 1 or (weighted and self.scale_fusion is not None)
        inputs = self.preprocess_images(images, scales)
        fused_size = size if self.stretch else inputs.shape[2:]
        total = None
        for output in self.forward_scales(inputs, scales, fused_size, weighted):
            logits = self.sem_seg_head.postprocess_logits(output.logits.float())
            logits = resize(logits, fused_size)
            if output.weight is None:
                total = logits
            elif total is None:
                total = logits * output.weight
            else:
                total = total.addcmul_(logits, output.weight)
            del output, logits  # free them before the next, larger scale runs
        assert total is not None
        if self.stretch:
            return total
        cropped = total.narrow(2, 0, images.shape[2]).narrow(3, 0, images.shape[3])
        return resize(cropped, size)

    def predict_logits(self, images: Tensor, scale: float) -> Tensor:
        """Return the logits of a single scale, without upsampling or cropping them.

        Args:
            images: (N, C, H, W), in 0-255.
            scale: the image scale.

        Returns:
            (N, K, h, w) float32 at the head's stride, covering the output of `preprocess_images`.
        """
        inputs = self.preprocess_images(images, [scale])
        (output,) = self.forward_scales(inputs, [scale], size=(), weighted=False)
        return self.sem_seg_head.postprocess_logits(output.logits.float())

    def get_input_divisibility(self, scales: Sequence[float]) -> int:
        """Return the multiple to which `preprocess_images` rounds up the height and width."""
        if self.stretch:
            return _TRAIN_STRETCH_DIVISIBILITY if self.training else _TEST_STRETCH_DIVISIBILITY
        has_fractional_scale = any(scale % 1 for scale in scales)
        return 2 * self.size_divisibility if has_fractional_scale else self.size_divisibility

    def preprocess_images(self, images: Tensor, scales: Sequence[float]) -> Tensor:
        """Normalize the images, and stretch them or pad them at the bottom and right.

        Args:
            images: (N, C, H, W), in 0-255.
            scales: the image scales that will be run.

        Returns:
            (N, C, H', W'), with H and W rounded up to a valid size.
        """
        divisibility = self.get_input_divisibility(scales)
        height, width = (_round_up(length, divisibility) for length in images.shape[2:])
        images = self.normalise(images)
        if self.stretch:
            return resize(images, (height, width))
        return F.pad(images, (0, width - images.shape[3], 0, height - images.shape[2]))

    def forward_scales(
        self, inputs: Tensor, scales: Sequence[float], size: Sequence[int], weighted: bool = True
    ) -> Iterator[ScaleOutput]:
        """Return an iterator over the network's output at each scale.

        Args:
            inputs: (N, C, H, W), from `preprocess_images`.
            scales: in ascending order.
            size: the height and width of each `ScaleOutput.weight`.
            weighted: if False, the weights are None and the scale fusion does not run.
        """
        fusion = self.scale_fusion if weighted else None
        outputs = self._iterate_scales(inputs, scales, size, weighted, fusion)
        if fusion is None or not fusion.is_normalised:
            return outputs
        all_outputs: Any = list(outputs)
        total_weight = sum(output.weight for output in all_outputs)
        return (output._replace(weight=output.weight / total_weight) for output in all_outputs)

    def _iterate_scales(
        self,
        inputs: Tensor,
        scales: Sequence[float],
        size: Sequence[int],
        weighted: bool,
        fusion: ScaleFusion | None,
    ) -> Iterator[ScaleOutput]:
        """Yield each scale's output with its unnormalized weight."""
        head_stride = self.sem_seg_head.output_shape.stride
        density_size = [length // head_stride for length in inputs.shape[2:]]
        optical_depth = inputs.new_zeros(inputs.shape[0], 1, 1, 1)
        # Without a scale fusion, the weights stay uniform.
        weight = optical_depth + 1 / len(scales) if weighted else None
        for scale in scales:
            is_opaque = fusion is not None and fusion.last_is_opaque and scale == scales[-1]
            output, density = self._forward_scale(
                inputs, scale, fusion=None if is_opaque else fusion, density_size=density_size
            )
            if density is not None:
                weight = resize(render_weight(density, optical_depth), size)
                optical_depth = optical_depth + density
            elif is_opaque:
                weight = resize(torch.exp(-optical_depth), size)
            yield output._replace(weight=weight)

    def _forward_scale(
        self, inputs: Tensor, scale: float, fusion: ScaleFusion | None, density_size: Sequence[int]
    ) -> tuple[ScaleOutput, Tensor | None]:
        """Return one scale's output, without a weight, and its density if ``fusion`` is given."""
        if scale != 1 or self.stretch:
            # The authors' scales give multiples of `size_divisibility`; others are rounded up.
            scaled_size = [
                _round_up(_scale_length(length, scale), self.size_divisibility)
                for length in inputs.shape[2:]
            ]
            inputs = resize(inputs, scaled_size)
        features = self.backbone(inputs)
        student_features = None
        if self.training and self.feature_head:
            student_features = self.feature_head(features)
        fused, stages = self.neck(features)
        stage_logits = []
        if self.training:
            stage_logits = [head(x) for head, x in zip(self.stage_heads, stages, strict=False)]
        del features, stages  # free them before the head runs

        feature_size = None
        if fusion is not None:
            feature_size = density_size if fusion.reads_resized else fused.shape[2:]
        logits, head_features, coarse_logits = self.sem_seg_head(fused, feature_size)
        density = None if fusion is None else fusion(head_features, density_size)
        output = ScaleOutput(
            scale=scale,
            weight=None,
            logits=logits,
            coarse_logits=coarse_logits,
            stage_logits=stage_logits,
            features=student_features,
        )
        return output, density


def _round_up(length: int, divisor: int) -> int:
    return (length + divisor - 1) // divisor * divisor


def _scale_length(length: int, scale: float) -> int:
    """Return ⌊scale·length⌋, plus 1 if ``scale`` is so small that this could be 0."""
    scaled = length * round(scale * _SCALE_DENOMINATOR) // _SCALE_DENOMINATOR
    return scaled + 1 if scale < 1 / 32 else scaled
