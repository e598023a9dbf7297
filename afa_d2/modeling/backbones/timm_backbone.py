"""timm's DLA, or any other timm encoder, as a backbone."""

from functools import partial
from typing import Any

import timm
import torch
from detectron2.modeling import Backbone
from timm.layers import BatchNormAct2d
from torch import Tensor, nn

from ...config.defaults import IMAGENET_WEIGHTS
from ...layers import BatchNorm, Norm
from ...utils.errors import UserError

# oneDNN's largest channel block size.
_CHANNEL_BLOCK = 16
# Loading a state dict with this key, as ``afa://imagenet`` has, loads timm's pretrained weights.
IMAGENET_MARKER_KEY = "imagenet_weights"
IMAGENET_INFERENCE_ERROR = (
    f"MODEL.WEIGHTS is {IMAGENET_WEIGHTS}, which can start training but cannot predict. "
    "Set MODEL.WEIGHTS to a trained checkpoint, such as model_final.pth."
)


class TimmBackbone(Backbone):
    """Outputs a timm encoder's last feature map at each level, from stride 2 on.

    A dilated stage counts as a level. Only `load_imagenet_weights` accesses the network.
    """

    weights_file_key = "TRUNK_FILE"  # in MODEL.BACKBONE, for error messages

    def __init__(
        self, name: str, weights_file: str = "", norm: Norm = BatchNorm, **options: Any
    ) -> None:
        """
        Args:
            name: a timm model, optionally with the tag of its weights: ``resnet18.a1_in1k``.
            weights_file: a local copy of those weights.
            norm: builds the layer that replaces each batch norm, from its channel count.
            options: keyword arguments of ``timm.create_model``.
        """
        super().__init__()
        if not timm.is_model(name):
            raise UserError(
                f"timm has no model {name!r}. Set MODEL.BACKBONE.TRUNK to dla34, dla102x, dla169 "
                "or another name from timm.list_models()."
            )
        self.name = name
        self.weights_file = weights_file
        self.options: dict[str, Any] = {"features_only": True, **options}
        try:
            self.trunk = _replace_batch_norms(self._create_trunk(pretrained=False), norm)
        except RuntimeError as error:
            raise UserError(f"timm cannot build {name} as a trunk: {error}") from error
        _replace_pointwise_strides(self.trunk)
        self.register_load_state_dict_pre_hook(TimmBackbone._resolve_imagenet_marker)
        self._set_output_shapes()

    def _set_output_shapes(self) -> None:
        self._is_nhwc = getattr(self.trunk, "output_fmt", "NCHW") == "NHWC"
        feature_info: Any = self.trunk.feature_info
        strides = feature_info.reduction()
        channels = feature_info.channels()
        self._indices = {}
        level = 0
        for index, stride in enumerate(strides):
            if stride == self.options.get("output_stride"):
                level += 1  # a dilated stage keeps the stride, but is a new level
            level = max(level, stride.bit_length() - 1)
            if level:
                self._indices[f"level{level}"] = index
        self._out_features = list(self._indices)
        self._out_feature_strides = {name: strides[i] for name, i in self._indices.items()}
        self._out_feature_channels = {name: channels[i] for name, i in self._indices.items()}

    def _create_trunk(self, pretrained: bool) -> nn.Module:
        overlay = {"file": self.weights_file} if self.weights_file else None
        return timm.create_model(
            self.name,
            pretrained,
            pretrained_cfg_overlay=overlay,
            **self.options,
        )

    @property
    def size_divisibility(self) -> int:
        return max(self._out_feature_strides.values())

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """(N, C, H, W), normalized, H and W multiples of `size_divisibility` → features by name."""
        features = self.trunk(images)
        if self._is_nhwc:
            features = [x.permute(0, 3, 1, 2) for x in features]
        return {name: features[index] for name, index in self._indices.items()}

    def build_example_input(self) -> Tensor:
        """Return the smallest (1, C, H, W) batch that the trunk is known to accept."""
        pretrained_cfg: Any = getattr(self.trunk, "pretrained_cfg", {})
        size = pretrained_cfg["input_size"][1] if pretrained_cfg.get("fixed_input_size") else 64
        size += -size % self.size_divisibility
        device = next(self.parameters()).device
        return torch.zeros(1, self.options.get("in_chans", 3), size, size, device=device)

    def has_unused_parameters(self) -> bool:
        """Return whether a trainable parameter affects no output, such as in unpruned stages."""
        parameters = [x for x in self.parameters() if x.requires_grad]
        was_training = self.training
        with torch.enable_grad():
            outputs = self.eval()(self.build_example_input().to(next(self.parameters()).dtype))
            total = torch.stack([x.sum() for x in outputs.values()]).sum()
        self.train(was_training)
        if not total.requires_grad:
            return bool(parameters)
        return any(x is None for x in torch.autograd.grad(total, parameters, allow_unused=True))

    def load_imagenet_weights(self) -> None:
        """Load timm's pretrained weights into the trunk, downloading them if necessary."""
        try:
            pretrained = self._create_trunk(pretrained=True)
        except Exception as error:  # the hub client, safetensors and torch raise different types
            raise UserError(
                f"Could not get the pretrained weights of {self.name} from "
                f"{self.weights_file or 'the Hugging Face hub'}: {error}\n"
                f"Check the connection, or point MODEL.BACKBONE.{self.weights_file_key} at a copy "
                "of timm's model.safetensors, or pass MODEL.WEIGHTS '' to train from random "
                "weights."
            ) from error
        # Replacing the norms gives the state dict this trunk's keys. strict=False, because a group
        # norm has no running statistics.
        pretrained = _replace_batch_norms(pretrained, BatchNorm)
        self.trunk.load_state_dict(pretrained.state_dict(), strict=False)

    def _resolve_imagenet_marker(self, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        """Replace the marker key in ``state`` with timm's pretrained weights."""
        if state.pop(prefix + IMAGENET_MARKER_KEY, None) is None:
            return
        if not self.training:
            raise UserError(IMAGENET_INFERENCE_ERROR)
        for module in self.modules():
            if isinstance(module, TimmBackbone):
                module.load_imagenet_weights()
        state.update(self.state_dict(prefix=prefix))


def _replace_pointwise_strides(trunk: nn.Module) -> None:
    """Subsample the input of each narrow strided 1×1 convolution, and remove its stride.

    In channels-last, oneDNN's weight gradient of such a convolution writes out of bounds
    (https://github.com/uxlfoundation/oneDNN/issues/6035).
    """
    for conv in trunk.modules():
        if not isinstance(conv, nn.Conv2d) or conv.in_channels >= _CHANNEL_BLOCK:
            continue
        if conv.kernel_size == (1, 1) and conv.padding == (0, 0) and conv.stride != (1, 1):
            conv.register_forward_pre_hook(partial(_subsample_input, conv.stride))
            conv.stride = (1, 1)


def _subsample_input(stride: tuple[int, ...], _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][..., :: stride[0], :: stride[1]]


def _replace_batch_norms(module: nn.Module, build_norm: Norm) -> nn.Module:
    """Replace the batch norms of a freshly built or loaded ``module``."""
    if not isinstance(module, nn.BatchNorm2d):
        for name, child in module.named_children():
            setattr(module, name, _replace_batch_norms(child, build_norm))
        return module
    norm: Any = build_norm(module.num_features)
    norm.eps = module.eps
    norm.momentum = module.momentum
    norm.load_state_dict(module.state_dict(), strict=False)
    if isinstance(module, BatchNormAct2d):
        return nn.Sequential(norm, module.drop, module.act)
    return norm
