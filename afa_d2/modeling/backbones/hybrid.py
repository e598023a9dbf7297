"""A plain vision transformer for semantics, with a shallow convolutional trunk for detail."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ...layers import resize
from .timm_backbone import TimmBackbone

_STRIDE = 16


class HybridBackbone(TimmBackbone):
    """``level4`` is the transformer's last feature map; the finer levels come from ``detail``."""

    def __init__(self, name: str, detail: TimmBackbone, window: int = 512, **options: Any) -> None:
        """
        Args:
            name: a timm model with one resolution, such as ``vit_small_patch14_dinov2.lvd142m``.
            detail: a trunk that ends at stride 8.
            window: the maximum window size in pixels. The transformer runs on equal windows, so its
                cost is linear in the image's area, and its input size is close to that in training.
            options: keyword arguments of `TimmBackbone`.
        """
        super().__init__(name, features_only=False, dynamic_img_size=True, **options)
        self.detail = detail
        self.max_window_patches = max(window // _STRIDE, 1)  # along each axis
        detail.weights_file_key = "DETAIL_TRUNK_FILE"
        self._out_features = [*detail._out_features, *self._out_features]
        self._out_feature_strides = detail._out_feature_strides | self._out_feature_strides
        self._out_feature_channels = detail._out_feature_channels | self._out_feature_channels

    def _create_trunk(self, pretrained: bool) -> nn.Module:
        # timm's features_only wrapper would drop the final normalization layer.
        trunk: Any = super()._create_trunk(pretrained)
        trunk.prune_intermediate_layers(1, prune_head=True)
        trunk.attn_pool = None
        return trunk

    def _set_output_shapes(self) -> None:
        trunk: Any = self.trunk
        self.patch_size = trunk.patch_embed.feat_ratio()
        self._out_features = ["level4"]
        self._out_feature_strides = {"level4": _STRIDE}
        self._out_feature_channels = {"level4": trunk.embed_dim}

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """(N, C, H, W), normalized, H and W multiples of 16 → feature maps by name."""
        return self.detail(images) | {"level4": self._forward_windows(images)}

    def _forward_windows(self, images: Tensor) -> Tensor:
        """Run the transformer on each window: (N, C, H, W) → (N, embed_dim, H/16, W/16)."""
        trunk: Any = self.trunk
        patch_size = self.patch_size
        batch_size, channels = images.shape[:2]
        # The sizes of the image and of a window, in patches.
        height, width = (size // _STRIDE for size in images.shape[2:])
        row_count = _ceil_div(height, self.max_window_patches)
        column_count = _ceil_div(width, self.max_window_patches)
        window_height = _ceil_div(height, row_count)
        window_width = _ceil_div(width, column_count)
        padded_height = row_count * window_height
        padded_width = column_count * window_width

        # Resize so that a patch covers `_STRIDE` input pixels, and pad to whole windows.
        x = resize(images, (height * patch_size, width * patch_size))
        right_padding = (padded_width - width) * patch_size
        bottom_padding = (padded_height - height) * patch_size
        x = F.pad(x, (0, right_padding, 0, bottom_padding))

        # Move the windows to the batch dimension.
        x = x.reshape(
            batch_size,
            channels,
            row_count,
            window_height * patch_size,
            column_count,
            window_width * patch_size,
        )
        x = x.permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
        (x,) = trunk.forward_intermediates(
            x, indices=1, norm=True, output_fmt="NLC", intermediates_only=True
        )

        # Merge the windows, and crop the padding.
        embed_dim = trunk.embed_dim
        x = x.reshape(batch_size, row_count, column_count, window_height, window_width, embed_dim)
        x = x.transpose(2, 3).reshape(batch_size, padded_height, padded_width, embed_dim)
        return x.narrow(1, 0, height).narrow(2, 0, width).permute(0, 3, 1, 2)


def _ceil_div(number: int, divisor: int) -> int:
    return (number + divisor - 1) // divisor
