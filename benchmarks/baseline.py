"""Reference implementation of AFA-DLA with OCR and SSR, for speed and correctness comparisons.

It runs eagerly in float32 and the default memory format, without algebraic simplifications. It has
the state-dict keys and the multiply-accumulate count of the authors' code, so submodule names
follow that code. It imports nothing from afa_d2.
"""

import math

import timm
import torch
import torch.nn.functional as F
from timm.models.dla import DlaTree
from torch import nn

IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
IGNORE_LABEL = 255


def _resize(x, size):
    return F.interpolate(x, tuple(size), mode="bilinear", align_corners=False)


def _build_conv_block(in_channels, out_channels, kernel_size, bias=False):
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=bias)
    norm_act = nn.Sequential(nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))
    return nn.Sequential(conv, norm_act)


def build_bilinear_upsampling(channels, factor):
    """Return a depthwise transposed convolution that is initialized to bilinear interpolation.

    Args:
        channels: the number of input and output channels.
        factor: the upsampling factor, an even number.
    """
    conv = nn.ConvTranspose2d(
        channels,
        channels,
        kernel_size=2 * factor,
        stride=factor,
        padding=factor // 2,
        groups=channels,
        bias=False,
    )
    ramp = 1 - (torch.arange(2 * factor) - (factor - 0.5)).abs() / factor
    conv.weight.data[:] = torch.outer(ramp, ramp)
    return conv


class SpatialAttention(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = _build_conv_block(channels, channels, 3)
        self.conv_inner = _build_conv_block(channels, channels, 3)
        self.final = nn.Sequential(nn.Conv2d(channels, 1, 1, bias=False))

    def forward(self, x):
        return self.final(self.conv_inner(self.conv(x)))


class ChannelAttention(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv1 = _build_conv_block(channels, channels // 16, 1)
        self.conv2 = nn.Sequential(nn.Conv2d(channels // 16, channels, 1, bias=False))

    def forward(self, x):
        pooled = F.adaptive_max_pool2d(x, 1), F.adaptive_avg_pool2d(x, 1)
        return sum(self.conv2(self.conv1(vector)) for vector in pooled)


def _build_trunk(trunk_name):
    """Return timm's DLA, with the projections that the authors' code computes and discards."""
    trunk = timm.create_model(trunk_name)
    for tree in list(trunk.modules()):
        if isinstance(tree, DlaTree) and tree.levels > 1:
            first_leaf = tree
            while first_leaf.levels > 1:
                first_leaf = first_leaf.tree1
            if isinstance(first_leaf.project, nn.Sequential):
                conv = first_leaf.project[0]
                tree.project = nn.Sequential(
                    nn.Conv2d(conv.in_channels, conv.out_channels, 1, bias=False),
                    nn.BatchNorm2d(conv.out_channels),
                )
    return trunk


class Backbone(nn.Module):
    def __init__(self, trunk_name):
        super().__init__()
        self.base = _build_trunk(trunk_name)
        channels = self.base.channels  # indexed by level
        self.afa_dla_up = nn.ModuleDict()
        for stage_index in range(4):
            level = 4 - stage_index
            stage = nn.ModuleDict()
            for node in range(1, stage_index + 2):
                stage[f"proj_{node}"] = _build_conv_block(channels[level + 1], channels[level], 1)
                stage[f"up_{node}"] = build_bilinear_upsampling(channels[level], 2)
                stage[f"sa_{node}"] = SpatialAttention(channels[level])
                stage[f"ca_{node}"] = ChannelAttention(channels[level])
            self.afa_dla_up[f"afa_ida_{stage_index}"] = stage
        self.proj_1 = _build_conv_block(channels[3], 32, 1)
        self.proj_2 = _build_conv_block(channels[2], 32, 1)
        self.level_sa = SpatialAttention(32)
        self.level_ca = ChannelAttention(32)

    def forward(self, x):
        features = [self.base.level0(self.base.base_layer(x))]
        for level in range(1, 6):
            features.append(getattr(self.base, f"level{level}")(features[-1]))

        # Binary fusion.
        stage_outputs = []
        for stage_index, stage in enumerate(self.afa_dla_up.values()):
            level = 4 - stage_index
            x = features[level]
            for node in range(1, stage_index + 2):
                deep = stage[f"up_{node}"](stage[f"proj_{node}"](features[level + node]))
                spatial = stage[f"sa_{node}"](x).sigmoid()
                channel = stage[f"ca_{node}"](deep).sigmoid()
                x = spatial * (1 - channel) * x + (1 - spatial) * channel * deep
                features[level + node] = x
            stage_outputs.append(x)

        # Multiple feature fusion.
        size = x.shape[2:]
        fusion_inputs = [
            _resize(self.proj_1(stage_outputs[1]), size),
            _resize(self.proj_2(stage_outputs[2]), size),
            x,
        ]
        fused = 0
        for feature in fusion_inputs:
            spatial = self.level_sa(feature).sigmoid()
            channel = self.level_ca(feature).sigmoid()
            fused = spatial * channel * feature + (1 - spatial) * (1 - channel) * fused
        return fused, stage_outputs


def _build_ocr_projection():
    return nn.Sequential(*_build_conv_block(256, 128, 1), *_build_conv_block(128, 128, 1))


class OCR(nn.Module):
    def __init__(self, class_count):
        super().__init__()
        self.conv3x3_ocr = _build_conv_block(32, 256, 3, bias=True)
        self.aux_head = _build_conv_block(32, 32, 1, bias=True)
        self.aux_head.append(nn.Conv2d(32, class_count, 1))
        block = {
            "f_pixel": _build_ocr_projection(),
            "f_object": _build_ocr_projection(),
            "f_down": _build_conv_block(256, 128, 1),
            "f_up": _build_conv_block(128, 256, 1),
        }
        output_block = _build_conv_block(512, 256, 1).append(nn.Dropout2d(0.05))
        self.ocr_distri_head = nn.ModuleDict()
        self.ocr_distri_head["object_context_block"] = nn.ModuleDict(block)
        self.ocr_distri_head["conv_bn_dropout"] = output_block
        self.cls_head = nn.Conv2d(256, class_count, 1)

    def forward(self, fused):
        block = self.ocr_distri_head["object_context_block"]
        pixels = self.conv3x3_ocr(fused)
        auxiliary_logits = self.aux_head(fused)
        objects = (auxiliary_logits.flatten(2).softmax(2) @ pixels.flatten(2).mT).mT.unsqueeze(3)
        query = block["f_pixel"](pixels).flatten(2).mT
        key = block["f_object"](objects).flatten(2)
        value = block["f_down"](objects).flatten(2).mT
        context = ((query @ key / math.sqrt(128)).softmax(2) @ value).mT.contiguous()
        context = block["f_up"](context.unflatten(2, pixels.shape[2:]))
        features = self.ocr_distri_head["conv_bn_dropout"](torch.cat([context, pixels], 1))
        return self.cls_head(features), auxiliary_logits, features


class Baseline(nn.Module):
    def __init__(self, trunk_name, class_count=19):
        """
        Args:
            trunk_name: a timm DLA, such as "dla34".
            class_count: the number of output channels, K.
        """
        super().__init__()
        self.backbone = Backbone(trunk_name)
        self.ocr = OCR(class_count)
        self.scale_space_attn = SpatialAttention(256)
        for stage in range(1, 5):
            level = 5 - stage
            classifier = nn.Conv2d(self.backbone.base.channels[level], class_count, 1)
            self.add_module(f"fc_{stage}", nn.Sequential(classifier))
            upsampling = build_bilinear_upsampling(class_count, 2**level).requires_grad_(False)
            self.add_module(f"up_{stage}", upsampling)

    def render(self, images, scales):
        """Run the network at each scale, and fuse the logits by scale-space rendering.

        Args:
            images: (N, 3, H, W) RGB in [0, 255].
            scales: resize factors, in increasing order.

        Returns:
            The rendered (N, K, H, W) logits by head, and the main head's logits at each scale.
            The heads are "main" and, in training, "ocr" and the stage indices 0 to 3.
        """
        size = images.shape[2:]
        divisor = 64 if self.training else 128
        x = (images / 255 - IMAGENET_MEAN.to(images)) / IMAGENET_STD.to(images)
        x = _resize(x, [math.ceil(length / divisor) * divisor for length in size])
        density_size = [length // 2 for length in x.shape[2:]]

        logits_by_scale = []
        densities = []
        for scale in scales:
            scaled_size = [int(scale * length) for length in x.shape[2:]]
            fused, stage_outputs = self.backbone(_resize(x, scaled_size))
            logits, auxiliary_logits, features = self.ocr(fused)
            densities.append(self.scale_space_attn(_resize(features, density_size)).abs())
            heads = {"main": _resize(logits, size)}
            if self.training:
                heads["ocr"] = _resize(auxiliary_logits, size)
                for stage, stage_output in enumerate(stage_outputs, 1):
                    stage_logits = getattr(self, f"fc_{stage}")(stage_output)
                    stage_logits = getattr(self, f"up_{stage}")(stage_logits)
                    heads[stage - 1] = _resize(stage_logits.log_softmax(1), size)
            logits_by_scale.append(heads)

        alphas = []
        for index, density in enumerate(densities):
            optical_depth = sum(densities[:index], 0 * density)
            alphas.append(_resize((1 - torch.exp(-density)) * torch.exp(-optical_depth), size))
        pairs = list(zip(alphas, logits_by_scale, strict=True))
        rendered = {
            name: sum(alpha * heads[name] for alpha, heads in pairs) for name in logits_by_scale[0]
        }
        return rendered, [heads["main"] for heads in logits_by_scale]

    @torch.no_grad()
    def predict(self, image, scales=(1.0,), flip=False):
        """Return the (K, H, W) logits of one image.

        Args:
            image: (H, W, 3) uint8 RGB array.
            scales: resize factors, in increasing order.
            flip: whether to average with the horizontally flipped image's logits.
        """
        images = torch.tensor(image).to(next(self.parameters())).permute(2, 0, 1).contiguous()[None]
        logits = self.render(images, scales)[0]["main"]
        if flip:
            logits = (logits + self.render(images.flip(3), scales)[0]["main"].flip(3)) / 2
        return logits[0]

    def losses(self, images, labels):
        """Return the weighted loss terms, under the authors' names.

        Args:
            images: (N, 3, H, W) RGB in [0, 255].
            labels: (N, H, W) class indices or `IGNORE_LABEL`.
        """
        rendered, (half_scale_logits, full_scale_logits) = self.render(images, (0.5, 1.0))
        logits = rendered["main"]
        return {
            "main_loss": 0.5 * bce(logits, labels) + 0.5 * rmi(logits, labels),
            "ocr_aux_loss": 0.4 * bce(rendered["ocr"], labels),
            "scale_0_5": 0.05 * bce(half_scale_logits, labels),
            "scale_1_0": 0.05 * bce(full_scale_logits, labels),
            **{f"dla_aux_loss_{i}": 0.05 * bce(rendered[i], labels) for i in range(4)},
        }


def _encode_one_hot(labels, logits):
    """Return the (N, K, H, W) target and the (N, 1, H, W) validity mask, in ``logits.dtype``."""
    valid = labels != IGNORE_LABEL
    target = F.one_hot(labels.long() * valid, logits.shape[1]).permute(0, 3, 1, 2).to(logits.dtype)
    return target * valid[:, None], valid[:, None].to(logits.dtype)


def bce(logits, labels):
    """Binary cross-entropy, summed over classes and averaged over valid pixels.

    Args:
        logits: (N, K, H, W).
        labels: (N, H, W) class indices or `IGNORE_LABEL`.
    """
    target, valid = _encode_one_hot(labels, logits)
    total = F.binary_cross_entropy_with_logits(logits, target, valid, reduction="sum")
    return total / (valid.sum() + 1)


def _extract_centred_windows(x):
    """Pool (N, K, H, W) by 4, and return its zero-mean 3×3 windows as (N, K, 9, L) in float64."""
    x = F.avg_pool2d(x, kernel_size=4, stride=4, padding=2)
    height, width = x.shape[2] - 2, x.shape[3] - 2
    shifts = [x[:, :, i : i + height, j : j + width] for i in range(3) for j in range(3)]
    x = torch.stack(shifts, 2).flatten(3).double()
    return x - x.mean(3, keepdim=True)


def rmi(logits, labels):
    """Region mutual information loss, summed over classes and averaged over images.

    Args:
        logits: (N, K, H, W).
        labels: (N, H, W) class indices or `IGNORE_LABEL`.
    """
    target, valid = _encode_one_hot(labels, logits)
    target_windows = _extract_centred_windows(target)
    predicted_windows = _extract_centred_windows(logits.sigmoid() * valid + 1e-6)
    ridge = 5e-4 * torch.eye(9, device=target_windows.device, dtype=target_windows.dtype)
    cross_covariance = target_windows @ predicted_windows.mT
    target_covariance = target_windows @ target_windows.mT
    precision = torch.inverse(predicted_windows @ predicted_windows.mT + ridge)
    conditional_covariance = target_covariance - cross_covariance @ precision @ cross_covariance.mT
    return (0.5 * torch.logdet(conditional_covariance + ridge) / 9).mean(0).sum().to(logits.dtype)
