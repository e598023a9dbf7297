"""Wrappers that let Detectron2's trainer, predictor and checkpointer handle this project's configs.

`DefaultTrainer` has no registry for schedules, optimizers, loaders or evaluators. Unwrapped, it
rejects the poly schedule, trains with SGD whatever the config says, and reads palette masks as
brightness. For any other config or model, each wrapper calls Detectron2's code unchanged.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from detectron2.engine import DefaultPredictor, DefaultTrainer, SimpleTrainer
from detectron2.evaluation import DatasetEvaluator

from ..config.defaults import META_ARCHITECTURE
from ..config.migration import migrate_config
from ..config.nodes import copy_config
from ..data import build_test_loader, build_train_loader
from ..evaluation import Evaluator, build_evaluator
from ..modeling import MultiScaleSegmentor
from ..modeling.precision import select_compute_dtype
from ..modeling.preprocessing import resolve_preprocessing
from ..solver.build import build_optimizer
from ..solver.lr_scheduler import build_lr_scheduler
from ..utils.errors import UserError
from .config_resolution import Purpose, read_initial_checkpoint, resolve_config


class _EvaluatorAdapter(DatasetEvaluator):
    """An `Evaluator` that passes Detectron2's ``isinstance`` checks."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.evaluator = evaluator

    def reset(self) -> None:
        self.evaluator.reset()

    def process(self, inputs: Any, outputs: Any) -> None:
        self.evaluator.process(inputs, outputs)

    def evaluate(self) -> Any:
        return self.evaluator.evaluate()


def patch_default_trainer() -> None:
    builders: dict[str, Callable[..., Any]] = {
        "build_optimizer": build_optimizer,
        "build_lr_scheduler": build_lr_scheduler,
        "build_train_loader": _build_train_loader,
        "build_test_loader": build_test_loader,
        "build_evaluator": _build_evaluator,
    }
    for name, afa_builder in builders.items():
        setattr(DefaultTrainer, name, _wrap_builder(getattr(DefaultTrainer, name), afa_builder))
    original_build_model = DefaultTrainer.build_model.__func__
    original_init = DefaultTrainer.__init__

    @wraps(original_build_model)
    def build_model(cls: type, cfg: CfgNode) -> Any:
        return original_build_model(cls, _resolve_for_weights(cfg))

    @wraps(original_init)
    def initialize(self: Any, cfg: CfgNode) -> None:
        if not _is_afa_config(cfg):
            original_init(self, cfg)
            return
        original_init(self, resolve_config(cfg, Purpose.NEW_RUN, read_initial_checkpoint(cfg)))
        dtype = select_compute_dtype(cfg.MODEL.PRECISION, torch.device(cfg.MODEL.DEVICE))
        if dtype != torch.float16:  # AMPTrainer is for float16 on CUDA; the model has its autocast
            self._trainer = SimpleTrainer(self.model, self.data_loader, self.optimizer)

    DefaultTrainer.build_model = classmethod(build_model)
    DefaultTrainer.__init__ = initialize


def patch_default_predictor() -> None:
    original_init = DefaultPredictor.__init__

    @wraps(original_init)
    def initialize(self: Any, cfg: CfgNode) -> None:
        original_init(self, _resolve_for_weights(cfg))

    DefaultPredictor.__init__ = initialize


def patch_checkpointer() -> None:
    """`DetectionCheckpointer` verifies no checksum, unpickles files, and ignores stored configs."""
    original_load = DetectionCheckpointer.load

    @wraps(original_load)
    def load(self: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        if path and isinstance(model, MultiScaleSegmentor) and model.unresolved_cfg is not None:
            cfg = copy_config(model.unresolved_cfg, {"MODEL.WEIGHTS": str(path)})
            checkpoint = read_initial_checkpoint(cfg)
            if checkpoint and checkpoint.is_described:
                model.set_preprocessing(resolve_preprocessing(cfg, checkpoint.config()))
        return original_load(self, path, *args, **kwargs)

    DetectionCheckpointer.load = load


def _is_afa_config(cfg: CfgNode) -> bool:
    if cfg.MODEL.META_ARCHITECTURE == META_ARCHITECTURE:
        return True
    return cfg.get("FORMAT_VERSION", 1) > 1 and cfg.MODEL.META_ARCHITECTURE == "SemanticSegmentor"


def _resolve_for_weights(cfg: CfgNode) -> CfgNode:
    if cfg.MODEL.META_ARCHITECTURE != META_ARCHITECTURE:
        return cfg
    return resolve_config(cfg, Purpose.PREDICTION, read_initial_checkpoint(cfg))


def _wrap_builder(original: Any, afa_builder: Callable[..., Any]) -> Any:
    @wraps(original.__func__)
    def build(cls: type, cfg: CfgNode, *args: Any, **kwargs: Any) -> Any:
        if _is_afa_config(cfg):
            return afa_builder(migrate_config(cfg), *args, *kwargs.values())
        return original.__func__(cls, cfg, *args, **kwargs)

    return classmethod(build)


def _build_train_loader(cfg: CfgNode) -> Any:
    if cfg.SOLVER.ACCUMULATION_STEPS > 1:
        raise UserError(
            f"SOLVER.ACCUMULATION_STEPS is {cfg.SOLVER.ACCUMULATION_STEPS}, but DefaultTrainer "
            "cannot accumulate gradients. Use afa_d2.Trainer."
        )
    if cfg.DISTILL.TEACHER:
        raise UserError(
            f"DISTILL.TEACHER is {cfg.DISTILL.TEACHER}, but DefaultTrainer has no teacher. Use "
            "afa_d2.Trainer."
        )
    return build_train_loader(cfg)


def _build_evaluator(cfg: CfgNode, dataset_name: str) -> DatasetEvaluator:
    return _EvaluatorAdapter(build_evaluator(dataset_name, segfix=cfg.TEST.SEGFIX))
