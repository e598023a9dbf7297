"""Losses of low-resolution logits against a batch's labels, without saving full-size logits."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor, distributed

from ..layers import resize
from ..layers.sync_batch_norm import get_world_size
from ..losses import binary_cross_entropy, region_mutual_information, softmax_loss
from ..losses.eager_backward import call_with_eager_backward

# On a CPU, the batch is split into chunks of whole images with about this many logits, to fit the
# cache. A GPU processes the whole batch at once, which needs fewer kernel launches.
_CPU_CHUNK_ELEMENTS = 1 << 20

Postprocess = Callable[[Tensor], Tensor]


class FusedLogits(NamedTuple):
    """The lazily evaluated (N, K, H, W) sum over scales of weight·resize(postprocess(logits))."""

    logits: Sequence[Tensor]  # (N, K, h, w) for each scale
    weights: Sequence[Tensor] = ()  # (N, 1, H, W) for each scale; empty for one unweighted scale
    postprocess: Postprocess = lambda x: x


class Targets:
    """This rank's labels, and the losses of `FusedLogits` against them.

    The mean over the ranks of each loss, and of its gradient, equals that of the whole batch.
    """

    def __init__(
        self,
        labels: Tensor,
        ignore_value: int,
        positive_weights: Sequence[float] = (),
        class_weights: Sequence[float] = (),
        weight_correction: float = 0.0,
    ) -> None:
        """
        Args:
            labels: (N, H, W) class indices.
            ignore_value: the label of the pixels that contribute to no loss.
            positive_weights: K weights for `binary_cross_entropy`, or none.
            class_weights: K weights for `softmax_loss`, or none.
            weight_correction: the multiple of log(class_weights) that `compute_softmax_loss` adds
                to the logits. At 1, it cancels the bias that the weights cause in predictions.
        """
        valid = (labels != ignore_value)[:, None]
        self.labels = labels[:, None].long() * valid
        self.valid = valid.float()
        self.positive_weights = _convert_weights(positive_weights, labels.device)
        self.class_weights = _convert_weights(class_weights, labels.device)
        self.weight_correction = weight_correction
        pixel_count, image_count = _average_counts_over_ranks(valid.sum(), len(labels))
        self.pixel_normalizer = 1 / (pixel_count + 1 / get_world_size())
        self.image_normalizer = (pixel_count > 0) / image_count

    def compute_bce_loss(self, prediction: FusedLogits, weight: float = 1.0) -> Tensor:
        """Return `binary_cross_entropy`, averaged over the valid pixels.

        Args:
            prediction: the logits.
            weight: multiplies the loss.
        """
        loss_function = partial(binary_cross_entropy, positive_weights=self.positive_weights)
        return weight * self.pixel_normalizer * self._sum_loss(loss_function, prediction)

    def compute_rmi_loss(self, prediction: FusedLogits, weight: float = 1.0) -> Tensor:
        """Return `region_mutual_information`, averaged over the images.

        Args:
            prediction: the logits.
            weight: multiplies the loss.
        """
        loss = self._sum_loss(region_mutual_information, prediction)
        return weight * self.image_normalizer * loss

    def compute_softmax_loss(
        self, prediction: FusedLogits, ce: float = 1, ohem: float = 0, dice: float = 0
    ) -> Tensor:
        """Return `softmax_loss`.

        Args:
            prediction: the logits.
            ce, ohem, dice: the weights of its three terms.
        """
        loss_function = partial(
            softmax_loss, ce=ce, ohem=ohem, dice=dice, class_weights=self.class_weights
        )
        if self.weight_correction and self.class_weights is not None:
            # A weight of 0 excludes a class from the loss; its logit gets no offset.
            weights = self.class_weights.where(self.class_weights > 0, 1)[:, None, None]
            offsets = self.weight_correction * weights.log()
            postprocess = prediction.postprocess
            prediction = prediction._replace(postprocess=lambda x: postprocess(x) + offsets)
        # OHEM and Dice are not sums over images, so the batch cannot be split.
        return self._sum_loss(loss_function, prediction, allow_chunks=False)

    def _sum_loss(
        self,
        loss_function: Callable[[Tensor, Tensor, Tensor], Tensor],
        prediction: FusedLogits,
        allow_chunks: bool = True,
    ) -> Tensor:
        """Return the sum of ``loss_function(logits, labels, valid)`` over chunks of the batch."""
        scale_count = len(prediction.logits)

        def compute_chunk_loss(labels: Tensor, valid: Tensor, *tensors: Tensor) -> Tensor:
            size = labels.shape[2:]
            logits = [resize(prediction.postprocess(x), size) for x in tensors[:scale_count]]
            weights = tensors[scale_count:]
            fused = logits.pop(0)
            if weights:
                fused = fused * weights[0]
                for x, weight in zip(logits, weights[1:], strict=True):
                    fused.addcmul_(x, weight)
            return loss_function(fused, labels, valid)

        elements_per_image = prediction.logits[0].shape[1] * self.labels[0].numel()
        chunk_size = max(_CPU_CHUNK_ELEMENTS // elements_per_image, 1)
        float_logits = [x.float() for x in prediction.logits]
        inputs = [self.labels, self.valid, *float_logits, *prediction.weights]
        chunks: Iterable[Sequence[Tensor]] = [inputs]
        if self.labels.is_cpu and allow_chunks and chunk_size < len(self.labels):
            split_inputs = [x.split(chunk_size) for x in inputs]
            chunks = zip(*split_inputs, strict=True)
        losses = [call_with_eager_backward(compute_chunk_loss, *chunk) for chunk in chunks]
        return reduce(torch.add, losses)


def _convert_weights(weights: Sequence[float], device: torch.device) -> Tensor | None:
    if not weights:
        return None
    return torch.tensor(weights).float().to(device, non_blocking=True)


def _average_counts_over_ranks(pixel_count: Tensor, image_count: int) -> Tensor:
    counts = torch.stack([pixel_count, torch.full_like(pixel_count, image_count)])
    if get_world_size() > 1:
        distributed.all_reduce(counts)
    return counts / get_world_size()
