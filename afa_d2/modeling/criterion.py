"""The training loss: terms on the fused output, on each scale and on the auxiliary heads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode
from torch import Tensor

from ..layers import resize
from ..losses.distillation import compute_distillation_loss, compute_feature_loss
from ..utils.errors import UserError
from .options import select_option
from .targets import FusedLogits, Postprocess, Targets

_LossFunction = Callable[[FusedLogits], Tensor]


class ScaleOutput(NamedTuple):
    """The network's output for one image scale. Logits are (N, K, h, w), at their head's stride."""

    scale: float
    weight: Tensor | None  # (N, 1, H, W), the scale's weight in each output pixel
    logits: Tensor
    coarse_logits: Tensor | None
    stage_logits: list[Tensor]  # of the auxiliary heads; empty in inference
    features: Tensor | None = None  # of a `FeatureHead`


@dataclass
class Criterion:
    """The weighted loss terms.

    Each field but the last two is the ``MODEL.LOSS`` key of the same name; see
    ``config/defaults.py``. `from_config` matches them by name, so rename both or neither.
    """

    bce: float = 0.5
    rmi: float = 0.5
    ce: float = 0.0
    ohem: float = 0.0
    dice: float = 0.0
    teacher: float = 0.0
    features: float = 0.0
    stride: int = 1
    auxiliary: str = "bce"
    coarse: float = 0.4
    scale: float = 0.05
    level: float = 0.05
    level_factors: Sequence[float] = ()
    positive_weights: Sequence[float] = ()
    class_weights: Sequence[float] = ()
    weight_correction: float = 0.0
    ignore_value: int = 255
    weight: float = 1.0  # multiplies all terms

    def __post_init__(self) -> None:
        if not (self.bce or self.rmi or self.has_softmax):
            raise UserError(
                "MODEL.LOSS.BCE, RMI, CE, OHEM and DICE are all 0. Give one a weight above 0."
            )

    @property
    def has_softmax(self) -> bool:
        return bool(self.ce or self.ohem or self.dice)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> "Criterion":
        field_names = {field.name for field in fields(cls)}
        arguments: dict[str, Any] = {
            key.lower(): value
            for key, value in cfg.MODEL.LOSS.items()
            if key.lower() in field_names  # a user may have added keys
        }
        head = cfg.MODEL.SEM_SEG_HEAD
        return cls(**arguments, ignore_value=head.IGNORE_VALUE, weight=head.LOSS_WEIGHT)

    def check_compatibility(self, num_classes: int, stage_count: int) -> None:
        """Raise a `UserError` if the loss settings do not match the network.

        Args:
            num_classes: the head's number of classes.
            stage_count: the neck's number of stages.
        """
        per_class_weights = {
            "MODEL.LOSS.POSITIVE_WEIGHTS": self.positive_weights,
            "MODEL.LOSS.CLASS_WEIGHTS": self.class_weights,
        }
        for key, weights in per_class_weights.items():
            if len(weights) not in (0, num_classes):
                raise UserError(
                    f"{key} needs {num_classes} weights, one for each class, or none, "
                    f"got {len(weights)}."
                )
        if len(self.level_factors) not in (0, stage_count):
            raise UserError(
                f"MODEL.LOSS.LEVEL_FACTORS needs {stage_count} factors, one for each stage of the "
                f"neck, or none, got {len(self.level_factors)}."
            )
        if 0 <= self.ignore_value < num_classes:
            raise UserError(
                f"MODEL.SEM_SEG_HEAD.IGNORE_VALUE {self.ignore_value} is a class index. "
                f"Set it outside [0, {num_classes - 1}]."
            )

    def subsample_labels(self, labels: Tensor) -> Tensor:
        """Subsample (N, H, W) labels by ``stride``, with a random offset."""
        if self.stride == 1:
            return labels
        # A fixed offset would train the model to shift its boundaries in that direction.
        top, left = (int(torch.randint(min(size, self.stride), ())) for size in labels.shape[1:])
        return labels[:, top :: self.stride, left :: self.stride]

    def compute_distillation_losses(
        self, student_outputs: Sequence[Tensor], teacher_outputs: Sequence[Tensor]
    ) -> dict[str, Tensor]:
        """Return the distillation loss terms by name.

        Args:
            student_outputs: (N, K, h, w) logits and, optionally, (N, C, h, w) features.
            teacher_outputs: the teacher's, covering the same image region at any resolution.
        """
        resized = [
            resize(x, teacher_outputs[index].shape[2:]) for index, x in enumerate(student_outputs)
        ]
        logit_loss = compute_distillation_loss(resized[0], teacher_outputs[0])
        losses = {"loss_teacher": self.teacher * logit_loss}
        if len(resized) > 1:
            feature_loss = compute_feature_loss(resized[1], teacher_outputs[1])
            losses["loss_features"] = self.features * feature_loss
        return {name: self.weight * loss for name, loss in losses.items()}

    def __call__(
        self,
        outputs: Sequence[ScaleOutput],
        labels: Tensor,
        postprocess: Postprocess,
        stage_postprocesses: Sequence[Postprocess],
    ) -> dict[str, Tensor]:
        """Return the supervised loss terms by name. All are 0 if every pixel is ignored.

        Args:
            outputs: the network's output at each scale.
            labels: (N, H, W) class indices.
            postprocess: the head's `Head.postprocess_logits`.
            stage_postprocesses: that of each auxiliary head.
        """
        targets = Targets(
            labels,
            ignore_value=self.ignore_value,
            positive_weights=self.positive_weights,
            class_weights=self.class_weights,
            weight_correction=self.weight_correction,
        )
        main_terms = self._build_main_terms(targets)
        auxiliary_options: dict[str, list[_LossFunction]] = {
            "bce": [targets.compute_bce_loss],
            "ce": [targets.compute_softmax_loss],
            "main": list(main_terms.values()),
        }
        auxiliary_terms = select_option("MODEL.LOSS.AUXILIARY", self.auxiliary, auxiliary_options)

        def compute_auxiliary_loss(prediction: FusedLogits) -> Tensor:
            return reduce(torch.add, [term(prediction) for term in auxiliary_terms])

        scale_weights = [output.weight for output in outputs if output.weight is not None]
        prediction = FusedLogits([output.logits for output in outputs], scale_weights, postprocess)
        losses = {f"loss_{name}": term(prediction) for name, term in main_terms.items()}

        coarse_logits = [x.coarse_logits for x in outputs if x.coarse_logits is not None]
        if self.coarse and coarse_logits:
            prediction = FusedLogits(coarse_logits, scale_weights)
            losses["loss_coarse"] = self.coarse * compute_auxiliary_loss(prediction)

        if self.scale:
            for output in outputs:
                prediction = FusedLogits([output.logits], postprocess=postprocess)
                name = f"loss_scale_{output.scale:g}"
                losses[name] = self.scale * compute_auxiliary_loss(prediction)

        for index, stage_postprocess in enumerate(stage_postprocesses):
            stage_logits = [output.stage_logits[index] for output in outputs]
            prediction = FusedLogits(stage_logits, scale_weights, stage_postprocess)
            factor = self.level_factors[index] if self.level_factors else 1
            losses[f"loss_level_{index}"] = self.level * factor * compute_auxiliary_loss(prediction)

        if self.weight == 1:
            return losses
        return {name: self.weight * loss for name, loss in losses.items()}

    def _build_main_terms(self, targets: Targets) -> dict[str, _LossFunction]:
        """Return the weighted loss functions of the fused output, by name."""
        terms: dict[str, _LossFunction] = {}
        if self.bce:
            terms["bce"] = partial(targets.compute_bce_loss, weight=self.bce)
        if self.rmi:
            terms["rmi"] = partial(targets.compute_rmi_loss, weight=self.rmi)
        if self.has_softmax:
            # These share one softmax, so they are one term, with a name such as "ohem_dice".
            weights = {"ce": self.ce, "ohem": self.ohem, "dice": self.dice}
            name = "_".join(key for key, weight in weights.items() if weight)
            terms[name] = partial(
                targets.compute_softmax_loss, ce=self.ce, ohem=self.ohem, dice=self.dice
            )
        return terms
