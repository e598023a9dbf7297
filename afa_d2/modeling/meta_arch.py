"""The meta-architecture: Detectron2's input dicts and losses around the plain network."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY
from detectron2.structures import ImageList
from torch import Tensor

from ..data.readers.units import check_units, compute_sample_strides
from ..utils.errors import UserError
from .acceleration import accelerate, saving_memory
from .acceleration.compilation import Compiler
from .build import build_network
from .criterion import Criterion, ScaleOutput
from .network import Segmentor
from .options import get_negative_slope
from .precision import select_compute_dtype
from .preprocessing import resolve_preprocessing
from .state_dict_validation import StrictLoadingModule

BatchedInputs = Sequence[dict[str, Any]]


@META_ARCH_REGISTRY.register()
class MultiScaleSegmentor(StrictLoadingModule):
    """Semantic segmentation or boundary detection, composed from registered parts.

    Attributes:
        network: the plain module. Its submodules are this module's too, under the same names.
        logits_observer: if set, called in training with each batch and the (N, K, h, w) logits of
            its largest scale.
        unresolved_cfg: the config as it was passed to `build_model`, for `resolve_preprocessing`
            to be repeated when `DetectionCheckpointer` loads weights.
    """

    network: Segmentor

    @configurable
    def __init__(
        self,
        *,
        network: Segmentor,
        criterion: Criterion,
        task: str = "sem_seg",
        train_scales: Sequence[float] = (0.5, 1.0),
        flip: bool = False,
        precision: str = "auto",
        train_precision: str = "auto",
        negative_slope: float = 0.0,
        accelerated: bool = True,
        checkpointing: bool = False,
        compiled: bool = False,
        band_ranges: Sequence[Sequence[float]] = (),
        unresolved_cfg: CfgNode | None = None,
    ) -> None:
        """
        Args:
            task: "sem_seg" or "boundary", the key of the output.
            train_scales: the image scales that are fused in training.
            flip: average with the prediction for the flipped image.
            precision, train_precision: values of ``MODEL.PRECISION``, for inference and training.
            negative_slope: of the activations that the parts were built with.
            accelerated, checkpointing, compiled: ``MODEL.ACCELERATE``,
                ``ACTIVATION_CHECKPOINTING`` and ``COMPILE``.
            band_ranges: (C, 2), each input channel's values that are rescaled to 0 and 255; empty
                for 8-bit images.
        """
        super().__init__(negative_slope)
        class_count = network.sem_seg_head.num_classes
        if task not in ("sem_seg", "boundary") or (task == "boundary" and class_count != 2):
            raise UserError(
                "MODEL.TASK is sem_seg or, with exactly two classes, boundary; got "
                f"{task!r} with {class_count} classes."
            )
        criterion.check_compatibility(class_count, len(network.neck.stage_shapes))
        # Not a child module, which would prefix every key of the state dict.
        self.__dict__.update(network=network, _modules=network._modules)
        self.criterion = criterion
        self.task = task
        self.train_scales = sorted(set(train_scales))
        self.flip = flip
        self.band_ranges = band_ranges
        self.precision = precision
        self.train_precision = train_precision
        self.accelerated = accelerated
        self.checkpointing = checkpointing
        self.compiler = Compiler() if compiled else None
        self.unresolved_cfg = unresolved_cfg
        self.logits_observer: Callable[[BatchedInputs, Tensor], None] | None = None
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        unresolved_cfg = cfg.clone()
        cfg = resolve_preprocessing(cfg)  # the trunk's defaults, if the config is not resolved
        return {
            "network": build_network(cfg),
            "criterion": Criterion.from_config(cfg),
            "task": cfg.MODEL.TASK,
            "train_scales": cfg.MODEL.SCALE_FUSION.TRAIN_SCALES,
            "flip": cfg.TEST.FLIP,
            "precision": cfg.MODEL.PRECISION,
            "train_precision": cfg.MODEL.PRECISION if cfg.SOLVER.AMP.ENABLED else "float32",
            "negative_slope": get_negative_slope(cfg),
            "accelerated": cfg.MODEL.ACCELERATE,
            "checkpointing": cfg.MODEL.ACTIVATION_CHECKPOINTING,
            "compiled": cfg.MODEL.COMPILE,
            "band_ranges": _get_band_ranges(cfg),
            "unresolved_cfg": unresolved_cfg,
        }

    def set_preprocessing(self, cfg: CfgNode) -> None:
        """Take the keys of `resolve_preprocessing` from ``cfg``, which has as many channels."""
        if len(cfg.MODEL.PIXEL_MEAN) != len(self.pixel_mean):
            raise UserError(
                f"The weights take {len(cfg.MODEL.PIXEL_MEAN)} input channels, but the model was "
                f"built with {len(self.pixel_mean)}. Use the config.yaml stored with the weights."
            )
        self.pixel_mean.copy_(torch.tensor(cfg.MODEL.PIXEL_MEAN).view_as(self.pixel_mean))
        self.pixel_std.copy_(torch.tensor(cfg.MODEL.PIXEL_STD).view_as(self.pixel_std))
        self.network.stretch = cfg.INPUT.FIT == "stretch"
        self.band_ranges = _get_band_ranges(cfg)

    def train(self, mode: bool = True) -> "MultiScaleSegmentor":
        self.network.training = mode
        return super().train(mode)

    @property
    def device(self) -> torch.device:
        return self.negative_slope.device

    @property
    def pixel_mean(self) -> Tensor:
        return self.network.normalise.mean

    @property
    def pixel_std(self) -> Tensor:
        return self.network.normalise.std

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype of the convolutions in the current mode. Outputs and losses are float32."""
        precision = self.train_precision if self.training else self.precision
        return select_compute_dtype(precision, self.device)

    @property
    def is_softmax(self) -> bool:
        """Whether class probabilities are the softmax of the logits, as opposed to the sigmoid."""
        return self.criterion.has_softmax or self.network.sem_seg_head.gives_log_probabilities

    def forward(self, batched_inputs: BatchedInputs) -> Any:
        """
        Args:
            batched_inputs: a dict for each image.

                * "image": (C, H, W) in 0-255, in ``INPUT.FORMAT``'s order. In inference, a model
                  with ``band_ranges`` takes the bands' own units, unless the dict comes from
                  `build_test_loader`, which adds "label_space" and has rescaled the image.
                * "sem_seg", in training: (H, W) class indices.
                * "teacher_output", optional in training: a `TeacherOutput`.
                * "height" and "width", optional in inference: the output size.

        Returns:
            In training, the loss terms by name. In inference, for each image a dict with "sem_seg":
            (K, H, W) float32 logits, or with "boundary": (H, W) probabilities.
        """
        if self.training:
            return self._compute_losses(batched_inputs)
        outputs = []
        for inputs in batched_inputs:
            image = inputs["image"]
            if "label_space" not in inputs:
                image = self._rescale_intensity(image)
            size = inputs.get("height", image.shape[1]), inputs.get("width", image.shape[2])
            output = self.predict(image[None], size, self.network.scales, self.flip)[0]
            outputs.append({self.task: output[0] if self.task == "boundary" else output})
        return outputs

    def predict(
        self, images: Tensor, size: Sequence[int], scales: Sequence[float], flip: bool
    ) -> Tensor:
        """Run multi-scale inference.

        Args:
            images: (N, C, H, W) in 0-255.
            size: the output's height and width.
            scales: the image scales to fuse, in any order.
            flip: average with the prediction for the flipped images.

        Returns:
            (N, K, *size) logits, or (N, 1, *size) boundary probabilities.
        """
        self.require_weights()
        is_boundary = self.task == "boundary"
        run_network = partial(
            self._prepare_network(),
            size=size,
            scales=sorted(set(scales)),
            weighted=flip or is_boundary,
        )
        with self.autocast(self.compute_dtype):
            logits = apply_flip_tta(run_network, self._move_to_device(images), flip)
        if is_boundary:  # the softmax of two classes
            return (logits[:, 1:] - logits[:, :1]).sigmoid()
        return logits

    def predict_logits(self, images: Tensor, scales: Sequence[float], flip: bool) -> Tensor:
        """`predict` without the final upsampling, where a single pass allows that.

        Args:
            images, scales, flip: as for `predict`.

        Returns:
            (N, K, h, w), covering the images padded to a multiple of `padded_to`.
        """
        if not self._is_single_pass(scales, flip):
            return self.predict(images, images.shape[2:], scales, flip)
        self.require_weights()
        with self.autocast(self.compute_dtype):
            return self._prepare_network().predict_logits(self._move_to_device(images), scales[0])

    def padded_to(self, scales: Sequence[float], flip: bool) -> int:
        """Return the multiple that the area covered by `predict_logits` is padded to.

        Args:
            scales, flip: as for `predict`.
        """
        return self.tile_grid(scales) if self._is_single_pass(scales, flip) else 1

    def tile_grid(self, scales: Sequence[float]) -> int:
        """Return the alignment at which tiles have the same feature grid as the whole image."""
        return 1 if self.network.stretch else self.network.get_input_divisibility(scales)

    def autocast(self, dtype: torch.dtype) -> torch.autocast:
        is_mixed = dtype != torch.float32
        return torch.autocast(self.device.type, dtype if is_mixed else None, enabled=is_mixed)

    def _is_single_pass(self, scales: Sequence[float], flip: bool) -> bool:
        return len(set(scales)) == 1 and not flip and self.task == "sem_seg"

    def _rescale_intensity(self, image: Tensor) -> Tensor:
        """Check a caller's (C, H, W) image, and map ``band_ranges`` to 0-255 and NaN to 0."""
        channel_count = len(self.pixel_mean)
        if image.ndim != 3 or image.shape[0] not in (channel_count, len(self.band_ranges) or 1):
            raise UserError(
                f'"image" has shape {tuple(image.shape)}, but the model takes ({channel_count}, H, '
                f"W). Give DefaultPredictor an (H, W, {channel_count}) array."
            )
        is_capturing = torch.jit.is_tracing() or torch.compiler.is_compiling()
        if not is_capturing and (self.band_ranges or image.dtype != torch.uint8):
            row_stride, column_stride = compute_sample_strides(image.shape[1:])
            sample = image.detach()[:, ::row_stride, ::column_stride].permute(1, 2, 0)
            ranges = self.band_ranges or [(0, 255)] * len(image)
            check_units(sample.float().cpu().numpy(), ranges, '"image"')
        if not self.band_ranges:
            return image
        bounds = torch.tensor(self.band_ranges, dtype=torch.float32, device=image.device)
        low, high = bounds.T[..., None, None]
        return ((image.float() - low) * (255 / (high - low))).clamp(0, 255).nan_to_num()

    def _compute_losses(self, batched_inputs: BatchedInputs) -> dict[str, Tensor]:
        self.mark_trained()
        network = self._prepare_network()
        scales = self.train_scales

        def collate(key: str, size_divisibility: int, pad_value: int) -> Tensor:
            tensors = [inputs[key].to(self.device, non_blocking=True) for inputs in batched_inputs]
            return ImageList.from_tensors(tensors, size_divisibility, pad_value).tensor

        images = self._move_to_device(collate("image", size_divisibility=0, pad_value=0))
        images = network.preprocess_images(images, scales)
        size_divisibility = 0 if network.stretch else network.get_input_divisibility(scales)
        padded_labels = collate("sem_seg", size_divisibility, self.criterion.ignore_value)
        labels = self.criterion.subsample_labels(padded_labels)
        weighted = network.scale_fusion is not None or len(scales) > 1
        recomputes_activations = self.accelerated and not (self.checkpointing or self.compiler)
        with saving_memory(recomputes_activations), self.autocast(self.compute_dtype):
            outputs = list(network.forward_scales(images, scales, labels.shape[1:], weighted))
        if self.logits_observer:
            self.logits_observer(batched_inputs, outputs[-1].logits.detach())
        postprocess = network.sem_seg_head.postprocess_logits
        stage_postprocess = [head.postprocess_logits for head in network.stage_heads]
        with self.autocast(torch.float32):  # also under a trainer's autocast
            losses = self.criterion(outputs, labels, postprocess, stage_postprocess)
            padded_size = padded_labels.shape[1:]
            return losses | self._compute_distillation_losses(
                batched_inputs, outputs[-1], padded_size
            )

    def _compute_distillation_losses(
        self, batched_inputs: BatchedInputs, output: ScaleOutput, padded_size: Sequence[int]
    ) -> dict[str, Tensor]:
        """``output`` is the largest scale's, and covers the crops padded to ``padded_size``."""
        teacher_outputs = {
            index: inputs["teacher_output"]
            for index, inputs in enumerate(batched_inputs)
            if "teacher_output" in inputs
        }
        if not teacher_outputs:
            return {}
        crop_size = batched_inputs[0]["image"].shape[1:]

        def select_unpadded(maps: Tensor) -> Tensor:
            sizes = zip(maps.shape[2:], crop_size, padded_size, strict=True)
            height, width = (-(-cells * crop // padded) for cells, crop, padded in sizes)
            return torch.stack([maps[i, :, :height, :width] for i in teacher_outputs]).float()

        student_maps = [
            self.network.sem_seg_head.postprocess_logits(select_unpadded(output.logits))
        ]
        if output.features is not None:
            student_maps.append(select_unpadded(output.features))
        teacher_maps = [torch.stack(maps) for maps in zip(*teacher_outputs.values(), strict=True)]
        return self.criterion.compute_distillation_losses(student_maps, teacher_maps)

    def _prepare_network(self) -> Segmentor:
        if self.compiler:
            self.compiler.consider(self.network, self.device)
        return accelerate(self.network, self.accelerated, self.checkpointing)

    def _move_to_device(self, images: Tensor) -> Tensor:
        images = images.to(self.device, non_blocking=True)
        return images.contiguous(memory_format=torch.channels_last)


def apply_flip_tta(run: Callable[[Tensor], Tensor], images: Tensor, flip: bool) -> Tensor:
    """Apply horizontal-flip test-time augmentation.

    Args:
        run: maps (N, C, H, W) to (N, K, h, w).
        images: (N, C, H, W).
        flip: False returns ``run(images)``.
    """
    if not flip:
        return run(images)
    unflipped_output = run(images.flip(3)).flip(3)
    return unflipped_output.add_(run(images)).div_(2)


def _get_band_ranges(cfg: CfgNode) -> Sequence[Sequence[float]]:
    return cfg.INPUT.RANGES[::-1] if cfg.INPUT.FORMAT == "BGR" else cfg.INPUT.RANGES
