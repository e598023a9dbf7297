"""Converting the AFA authors' checkpoints."""

import re
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model

from ..config.nodes import copy_config
from ..data.catalog import infer_label_space
from ..layers import BatchNorm
from ..modeling.preprocessing import resolve_preprocessing
from ..modeling.state_dict_validation import describe_state_dict_mismatch
from ..utils.errors import UserError
from ..utils.file_io import reserve_output_file
from .format import save_checkpoint
from .lightning import read_lightning_weights

_TRUNK = "backbone.trunk."
# Applied in order to the keys outside the trunk.
_RENAMES: tuple[tuple[str, Any], ...] = (
    (r"^(module\.|net\.)+", ""),
    # The authors' blocks are Sequentials: 0 is the convolution, 1.0 the norm, 2 and 3.0 a second
    # block's. Bare convolutions are mostly Sequentials of one.
    (r"\.conv\.", ".conv_outer."),
    (r"\b(final|conv2|fc|fc_\d)\.0\.", r"\1."),
    (r"\b(f_pixel|f_object)\.(\d)", lambda m: f"{m[1]}_#{int(m[2]) // 2 + 1}.{int(m[2]) % 2}"),
    (r"\.1\.0\.", ".norm."),
    (r"\.0\.", ".conv."),
    # Modules. The authors count from 1, which # marks.
    (r"^backbone\.afa_dla_up\.afa_ida_(\d)\.(\w+)_(\d)", r"neck.stages.\1.#\3.\2"),
    (r"^backbone\.proj_(\d)", r"neck.projections.#\1"),
    (r"^backbone\.level_(sa|ca)", r"neck.\1"),
    (r"^fc_(\d)", r"stage_heads.#\1"),
    (r"^fc\.", "sem_seg_head.classifier."),
    (r"\.proj\.", ".project."),
    (r"\.up\.", ".upsample."),
    (r"\.sa\.", ".fuse.spatial."),
    (r"\.ca\.", ".fuse.channel."),
    (r"^scale_space_attn", "scale_fusion.density"),
    ("conv_outer", "layers.0"),
    ("conv_inner", "layers.1"),
    ("final", "layers.2"),
    ("conv1", "squeeze"),
    ("conv2", "expand"),
    (r"^ocr\.conv3x3_ocr", "sem_seg_head.pixels"),
    (r"^ocr\.aux_head\.2", "sem_seg_head.coarse.1"),
    (r"^ocr\.aux_head", "sem_seg_head.coarse.0"),
    (r"^ocr\.cls_head", "sem_seg_head.classifier"),
    (r"^ocr\.ocr_distri_head(\.object_context_block)?", "sem_seg_head.context"),
    ("f_pixel_", "query."),
    ("f_object_", "key."),
    ("f_down", "value"),
    ("f_up", "widen"),
    ("conv_bn_dropout", "merge"),
    (r"#(\d)", lambda match: str(int(match[1]) - 1)),
)
# The ImageNet classifier, and the fixed upsamplers that `upsample_fading` computes.
_UNNEEDED = re.compile(rf"{_TRUNK}fc\.|up(_\d)?\.weight")
# timm has dropped the trunk's projections whose outputs the authors' code discards.
_TRUNK_PROJECTION = re.compile(rf"{_TRUNK}.*\.project\.")


def convert_checkpoint(source: Path, target: Path, cfg: CfgNode, overwrite: bool = False) -> None:
    """Convert one of the authors' Lightning checkpoints.

    Args:
        source, target: the authors' file and the checkpoint to write.
        cfg: describes the same architecture.
        overwrite: replace ``target`` even if this command did not write it.
    """
    if target.exists() and source.exists() and target.samefile(source):
        raise UserError(f"Converting would overwrite {source}. Give another output path.")
    outputs = reserve_output_file(target, "convert", overwrite)
    authors_cfg = copy_config(cfg, {"INPUT.FIT": "stretch"})
    cfg = resolve_preprocessing(copy_config(cfg, {"MODEL.WEIGHTS": ""}), trained_cfg=authors_cfg)
    model = build_model(cfg)
    model_state = model.state_dict()
    renamed = {_rename_key(key): x for key, x in read_lightning_weights(source).items()}
    weights = {
        key: x
        for key, x in renamed.items()
        if not _UNNEEDED.match(key) and (key in model_state or not _TRUNK_PROJECTION.match(key))
    }
    weights["negative_slope"] = model_state["negative_slope"]
    for name, module in model.named_modules():
        if not isinstance(module, BatchNorm):
            continue
        weights.setdefault(f"{name}.num_batches_tracked", torch.tensor(0))
        gain = f"{name}.weight"
        if cfg.MODEL.ACTIVATION == "leaky_relu" and not name.startswith(_TRUNK) and gain in weights:
            weights[gain] = weights[gain].float().abs() + module.eps  # as InPlace-ABN applies it
    if mismatch := describe_state_dict_mismatch(model, weights):
        raise UserError(
            f"{source} is not the model of this config ({mismatch}). Pass the config of the same "
            "dataset and trunk; the authors' models have MODEL.NECK.CHANNEL_NORM batch."
        )
    model.load_state_dict(weights)
    space = infer_label_space(cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES, cfg.DATASETS.TRAIN)
    save_checkpoint(outputs, target.name, model, cfg, space)


def _rename_key(key: str) -> str:
    if "backbone.base." in key:
        return _TRUNK + key.partition("backbone.base.")[2]
    for pattern, replacement in _RENAMES:
        key = re.sub(pattern, replacement, key)
    return key
