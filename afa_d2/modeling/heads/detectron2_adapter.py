"""Registering a `Head` so that Detectron2's `SemanticSegmentor` can use it too."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import SEM_SEG_HEADS_REGISTRY
from torch import Tensor, nn

from ...layers import resize
from ..criterion import Criterion, ScaleOutput
from .base import Head

HeadType = TypeVar("HeadType", bound=type[Head])


class Detectron2HeadAdapter(nn.Module):
    """Wraps a `Head` in the interface of Detectron2's semantic segmentation heads."""

    def __init__(self, head: Head, in_feature: str, criterion: Criterion) -> None:
        """
        Args:
            head: the wrapped head.
            in_feature: the name of the backbone's feature map that it takes.
            criterion: computes the losses in training.
        """
        super().__init__()
        self.head = head
        self.in_feature = in_feature
        self.criterion = criterion
        self.ignore_value = criterion.ignore_value

    def forward(
        self, features: Mapping[str, Tensor], targets: Tensor | None = None
    ) -> tuple[Tensor | None, dict[str, Tensor]]:
        """
        Args:
            features: the backbone's (N, C, h, w) feature maps by name.
            targets: (N, H, W) class indices, in training.

        Returns:
            ``(None, losses)`` in training; otherwise ``(logits, {})``, with (N, K, H, W) logits.
        """
        x = features[self.in_feature]
        logits, _, coarse_logits = self.head(x)
        if not self.training:
            size = [length * self.head.output_shape.stride for length in x.shape[2:]]
            return resize(self.head.postprocess_logits(logits.float()), size), {}
        assert targets is not None
        output = ScaleOutput(
            scale=1.0, weight=None, logits=logits, coarse_logits=coarse_logits, stage_logits=[]
        )
        with torch.autocast(x.device.type, enabled=False):
            return None, self.criterion([output], targets, self.head.postprocess_logits, [])


def register_head(head_class: HeadType) -> HeadType:
    """Register ``head_class`` in ``SEM_SEG_HEADS_REGISTRY`` for both meta-architectures.

    `MultiScaleSegmentor` passes one `ShapeSpec` and gets the head itself. `SemanticSegmentor`
    passes a dict, and gets an adapter on the finest of ``MODEL.SEM_SEG_HEAD.IN_FEATURES``.
    """

    def build_head(cfg: CfgNode, input_shape: Any) -> nn.Module:
        if isinstance(input_shape, ShapeSpec):
            return head_class(cfg, input_shape)
        names = [name for name in cfg.MODEL.SEM_SEG_HEAD.IN_FEATURES if name in input_shape]
        in_feature = min(names or input_shape, key=lambda name: input_shape[name].stride)
        head = head_class(cfg, input_shape[in_feature])
        return Detectron2HeadAdapter(head, in_feature, Criterion.from_config(cfg))

    build_head.__name__ = head_class.__name__
    SEM_SEG_HEADS_REGISTRY.register(build_head)
    return head_class
