"""The checkpoint file: weights with their config and classes, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from ..config.defaults import FORMAT_VERSION
from ..config.io import dump_config, parse_config
from ..data.label_space import LabelSpace, deserialize_label_space, serialize_label_space
from ..utils.errors import UserError
from ..utils.file_io import OutputDirectory, compute_digest
from .serialization import read_weights_file, resolve_weights_path


@dataclass(frozen=True)
class Checkpoint:
    """A deserialized checkpoint. One from Detectron2's trainer has no config and no classes."""

    path: str
    content: Mapping[str, Any]

    @property
    def weights(self) -> Mapping[str, Tensor]:
        return self.content["model"]

    @property
    def is_described(self) -> bool:
        return "format_version" in self.content

    @property
    def label_space(self) -> LabelSpace:
        self._get_metadata("class_names")
        return deserialize_label_space(self.content)

    def config(self, opts: Sequence[Any] = ()) -> CfgNode:
        """Return the training config, overridden by ``opts``, with this file as its weights."""
        cfg = parse_config(self._get_metadata("config"), opts)
        cfg.MODEL.WEIGHTS = self.path
        return cfg

    def _get_metadata(self, key: str) -> Any:
        if key not in self.content:
            raise UserError(
                f"{self.path} holds weights but no {key}. Give the config that it was trained "
                "with as --config-file, or as config_file in Python."
            )
        return self.content[key]


def save_checkpoint(
    outputs: OutputDirectory,
    name: str,
    model: nn.Module,
    cfg: CfgNode,
    space: LabelSpace,
    **extras: Any,
) -> None:
    """Write a checkpoint atomically, unless a weight is not finite.

    Args:
        outputs, name: the directory and the file name.
        model, cfg, space: the weights, their resolved config and their classes.
        extras: further entries, which must satisfy `is_plain_data`.
    """
    weights = model.state_dict()
    float_tensors = {key: x for key, x in weights.items() if x.is_floating_point()}
    if not torch.stack([x.isfinite().all() for x in float_tensors.values()]).all():
        first = next(key for key, x in float_tensors.items() if not x.isfinite().all())
        raise UserError(
            f"The weights have diverged: {first} is not finite, so {name} was not written. "
            "Lower SOLVER.BASE_LR and resume from the last checkpoint."
        )
    content = {
        "format_version": FORMAT_VERSION,
        "model": weights,
        "config": dump_config(cfg),
        **serialize_label_space(space),
        **extras,
    }
    with outputs.stage_file(name) as path, path.open("wb") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:  # which is how torch reports a short write
            raise OSError(str(error.__context__ or error)) from error


def read_checkpoint(path: str | Path) -> Checkpoint:
    """Read a file, run directory, URL or ``afa://`` name without running any code in it."""
    path = resolve_weights_path(path)
    content = read_weights_file(path)
    if (version := content.get("format_version", 0)) > FORMAT_VERSION:
        raise UserError(
            f"{path} was written by a later version of afa_d2 (format {version}; supported: "
            f"{FORMAT_VERSION}). Upgrade to read it."
        )
    return Checkpoint(str(path), content)


def compute_weights_digest(model: nn.Module) -> str:
    """Hash the state dict's values, independently of their file and device."""
    tensors = (x.cpu().flatten().view(torch.uint8) for x in model.state_dict().values())
    return compute_digest(x.numpy().tobytes() for x in tensors)
