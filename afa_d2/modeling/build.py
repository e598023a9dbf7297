"""Composing the network from the registered parts that a config names."""

from collections.abc import Sequence

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import (
    BACKBONE_REGISTRY,
    SEM_SEG_HEADS_REGISTRY,
    build_backbone,
    build_sem_seg_head,
)

from ..utils.errors import UserError
from .heads import Head, build_stage_head
from .heads.distillation import FeatureHead
from .necks import build_neck
from .network import Segmentor
from .options import select_option
from .scale_fusion import SCALE_FUSION_REGISTRY, ScaleFusion


def build_network(cfg: CfgNode) -> Segmentor:
    """Build the network, with random weights, from a resolved config."""
    model = cfg.MODEL
    _check_scales("TEST.SCALES", cfg.TEST.SCALES)
    _check_scales("MODEL.SCALE_FUSION.TRAIN_SCALES", model.SCALE_FUSION.TRAIN_SCALES)
    select_option("MODEL.BACKBONE.NAME", model.BACKBONE.NAME, dict(BACKBONE_REGISTRY))
    backbone = build_backbone(cfg)
    feature_shapes = backbone.output_shape()
    neck = build_neck(cfg, feature_shapes)
    head = _build_head(cfg, neck.output_shape)
    scale_fusion = _build_scale_fusion(cfg, head.output_shape)
    stage_heads = []
    if model.LOSS.LEVEL:
        stage_heads = [build_stage_head(cfg, shape) for shape in neck.stage_shapes]
    feature_head = None
    if cfg.DISTILL.TEACHER and model.LOSS.FEATURES:
        feature_head = FeatureHead(feature_shapes)
    max_stride = max(shape.stride for shape in feature_shapes.values())
    return Segmentor(
        backbone=backbone,
        neck=neck,
        sem_seg_head=head,
        scale_fusion=scale_fusion,
        stage_heads=stage_heads,
        feature_head=feature_head,
        pixel_mean=model.PIXEL_MEAN,
        pixel_std=model.PIXEL_STD,
        scales=cfg.TEST.SCALES,
        size_divisibility=max(max_stride, neck.size_divisibility),
        stretch=cfg.INPUT.FIT == "stretch",
    )


def _check_scales(key: str, scales: Sequence[float]) -> None:
    if not scales:
        raise UserError(f"{key} must list positive numbers, such as [0.5, 1.0], but is empty.")


def _build_head(cfg: CfgNode, input_shape: ShapeSpec) -> Head:
    name = cfg.MODEL.SEM_SEG_HEAD.NAME
    select_option("MODEL.SEM_SEG_HEAD.NAME", name, dict(SEM_SEG_HEADS_REGISTRY))
    try:
        head = build_sem_seg_head(cfg, input_shape)
    except AttributeError as error:
        # Detectron2's heads expect a dict of shapes, and fail by calling a dict method on the
        # ShapeSpec. Any other AttributeError is a bug in the head.
        if not (isinstance(error.obj, ShapeSpec) and hasattr(dict, error.name or "")):
            raise
        head = None
    if not isinstance(head, Head):
        raise UserError(
            f"MODEL.SEM_SEG_HEAD.NAME must name a subclass of afa_d2.modeling.Head, got {name}. "
            "For Detectron2's heads, set MODEL.META_ARCHITECTURE SemanticSegmentor."
        )
    return head


def _build_scale_fusion(cfg: CfgNode, input_shape: ShapeSpec) -> ScaleFusion | None:
    name = cfg.MODEL.SCALE_FUSION.NAME
    train_scales = cfg.MODEL.SCALE_FUSION.TRAIN_SCALES
    build_fusion = select_option("MODEL.SCALE_FUSION.NAME", name, dict(SCALE_FUSION_REGISTRY))
    fusion = build_fusion(cfg, input_shape)
    if fusion and fusion.last_is_opaque and len(set(train_scales)) < 2:
        raise UserError(
            f"MODEL.SCALE_FUSION.TRAIN_SCALES needs at least two distinct scales for {name}, "
            f"got {train_scales}."
        )
    return fusion
