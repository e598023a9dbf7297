"""The backend for exported ONNX files, which needs neither PyTorch nor Detectron2.

An exported graph has three parts: preprocessing, the network and postprocessing. The predictor's
own pre- and postprocessing are faster, so the runtime gets only the network.
"""

import json
from collections.abc import Mapping, Sequence
from functools import reduce
from importlib.util import find_spec
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
from yacs.config import CfgNode

from ...data import LabelSpace
from ...data.label_space import deserialize_label_space
from ...utils.constants import MAX_SIDE
from ...utils.errors import UserError
from ...utils.file_io import compute_digest
from ..predictor import Predictor
from .base import InferenceBackend
from .runtimes import open_session, resolve_runtime

# These values are stored in exported files.
METADATA_KEY = "afa_d2"
EXPORT_FORMAT_VERSION = 1
NETWORK_NODE_PREFIX = "network/"
NETWORK_INPUT_NAME = "pixels"  # (N, C, h, w) in 0-255
NETWORK_OUTPUT_NAME = "coarse"  # low-resolution logits

# The config keys that can be overridden after export, with their allowed values.
_OVERRIDABLE_KEYS = {
    "INPUT.MAX_SIZE_TEST": range(1, 1 << 31),
    "INPUT.MIN_SIZE_TEST": range(MAX_SIDE + 1),
    "MODEL.PRECISION": ("auto", "float32"),
    "MODEL.RUNTIME": None,  # resolve_runtime checks it
    "TEST.TILE_SIZE": range(1 << 31),
}


def is_exported(weights: object) -> bool:
    """Return whether the path ``weights`` has the suffix of an exported model."""
    return str(weights).lower().endswith((".onnx", ".pt2"))


def load_exported_model(path: Path, opts: Sequence[Any] = ()) -> Predictor:
    """Load a file that ``afa-d2 export`` wrote.

    Args:
        path: an ONNX file. A ``.pt2`` file is rejected, since loading it can execute code.
        opts: alternating config keys and values.
    """
    if path.suffix.lower() == ".pt2":
        raise UserError(
            f"Loading {path} could run code from it. Pass the checkpoint or an ONNX export, or "
            "open it with torch.export.load if you trust it."
        )
    if not find_spec("onnx"):
        raise UserError("An exported model needs more packages: pip install onnx openvino")
    if not path.is_file():
        raise UserError(f"There is no file {path}. Pass the file that `afa-d2 export` wrote.")
    return build_onnx_predictor(path.read_bytes(), opts, path)


def build_onnx_predictor(
    content: bytes, opts: Sequence[Any] = (), name: object = "The export"
) -> Predictor:
    """Build a predictor from an exported model in memory.

    Args:
        content: the bytes of the ONNX file.
        opts: alternating config keys and values.
        name: identifies the model in error messages.
    """
    backend = OnnxBackend(content, opts, name)
    return Predictor(backend.cfg, backend, backend.label_space)


class OnnxBackend(InferenceBackend):
    """Runs the network of an ONNX file. The arguments are those of `build_onnx_predictor`.

    Attributes:
        cfg: the keys of the checkpoint's config that inference reads.
        label_space: the classes.
        padding_values: for each channel, the value that pads an image to `fixed_size`.
        runtime: "openvino" or "onnxruntime".
    """

    def __init__(self, content: bytes, opts: Sequence[Any], name: object) -> None:
        self.name = name
        self._file_digest = compute_digest([content])
        proto, metadata = _parse_model(content, name)
        self.task = metadata["task"]
        self.is_softmax = metadata["is_softmax"]
        self.tile_alignment = metadata["tile_grid"]
        self.padding_multiple = metadata["padded_to"]
        self.fixed_size = metadata["fixed_size"]
        self.padding_values = metadata["filler"]
        self.channels = len(self.padding_values)
        self.label_space: LabelSpace = deserialize_label_space(metadata)
        self.cfg = _apply_overrides(CfgNode(metadata["config"]), opts, name)
        self.runtime = resolve_runtime(self.cfg.MODEL.RUNTIME)
        graph = _extract_network(proto)
        force_float32 = self.cfg.MODEL.PRECISION == "float32"
        try:
            self._session = open_session(graph, self.runtime, force_float32)
        except Exception as error:  # the runtimes have no common exception type
            raise UserError(
                f"{self.runtime} cannot run {name}. Set MODEL.RUNTIME to the other runtime, or "
                f"export the model again. The runtime's error: {error}"
            ) from error

    @property
    def network(self) -> Any:
        raise UserError(f"{self.name} is exported, and has no PyTorch module. Load its checkpoint.")

    def predict_logits(self, images: np.ndarray) -> list[np.ndarray]:
        return [self._session(self.build_network_input(image))[0] for image in images]

    def build_network_input(self, image: np.ndarray) -> np.ndarray:
        """Convert (h, w, C) to (1, C, h, w) float32, padded to `fixed_size` as the network pads."""
        height, width, channel_count = image.shape
        input_height, input_width = self.fixed_size or (height, width)
        pixels = np.empty((1, channel_count, input_height, input_width), np.float32)
        if (input_height, input_width) != (height, width):
            pixels[0] = np.reshape(self.padding_values, (-1, 1, 1))
        pixels[0, :, :height, :width] = np.moveaxis(image, 2, 0)
        return pixels

    def compute_digest(self) -> str:
        return compute_digest([self._file_digest, self.runtime])


def _parse_model(content: bytes, name: object) -> tuple[Any, dict[str, Any]]:
    """Return the validated ``onnx.ModelProto`` and its `METADATA_KEY` entry."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        proto = onnx.load_from_string(content)
        properties = {entry.key: entry.value for entry in proto.metadata_props}
        metadata = json.loads(properties[METADATA_KEY])
    except (DecodeError, KeyError, ValueError) as error:
        raise UserError(
            f"{name} is damaged, or was not written by this version's `afa-d2 export`. Export its "
            "checkpoint again."
        ) from error
    if metadata["format"] > EXPORT_FORMAT_VERSION:
        raise UserError(
            f"{name} was written by a later version of afa_d2: its format is {metadata['format']}, "
            f"and this version reads up to {EXPORT_FORMAT_VERSION}. Upgrade to read it."
        )
    tensor_names = {output for node in proto.graph.node for output in node.output}
    for tensor_name in (NETWORK_INPUT_NAME, NETWORK_OUTPUT_NAME):
        if tensor_name not in tensor_names:
            raise UserError(
                f"Another tool has changed {name}: it has no tensor {tensor_name!r}. Pass the file "
                "as it was exported."
            )
    if any(initializer.external_data for initializer in proto.graph.initializer):
        raise UserError(
            f"Another tool has changed {name}: its weights are in external files. Pass the file as "
            "it was exported."
        )
    return proto, metadata


def _extract_network(proto: Any) -> bytes:
    """Remove the pre- and postprocessing from ``proto`` in place, and serialize it."""
    graph = proto.graph
    value_infos = {value_info.name: value_info for value_info in graph.value_info}
    graph.input[0].CopyFrom(value_infos[NETWORK_INPUT_NAME])
    graph.output[0].CopyFrom(value_infos[NETWORK_OUTPUT_NAME])
    for entries in (graph.node, graph.initializer, graph.value_info):
        for index in reversed(range(len(entries))):
            if not entries[index].name.startswith(NETWORK_NODE_PREFIX):
                del entries[index]
    return proto.SerializeToString()


def _apply_overrides(cfg: CfgNode, opts: Sequence[Any], name: object) -> CfgNode:
    """Merge ``opts`` into a copy of ``cfg``. A fixed key may only be set to its current value."""
    if len(opts) % 2:
        raise UserError(f"{opts[-1]} has no value. Pass alternating config keys and values.")
    for key, raw_value in zip(opts[::2], opts[1::2], strict=True):
        merged = cfg.clone()
        try:
            merged.merge_from_list([key, raw_value])
            value = _get_config_value(merged, key)
            allowed_values = _OVERRIDABLE_KEYS.get(key, [_get_config_value(cfg, key)])
            is_allowed = allowed_values is None or (value is not None and value in allowed_values)
        except (AssertionError, KeyError, ValueError):  # an unknown key, or a type mismatch
            is_allowed = False
        if not is_allowed:
            raise UserError(
                f"{name} is exported, and cannot take {key} {raw_value}. It takes "
                f"{', '.join(_OVERRIDABLE_KEYS)}; pass other keys to `afa-d2 export`."
            )
        cfg = merged
    return cfg


def _get_config_value(cfg: Mapping[str, Any], dotted_key: str) -> Any:
    return reduce(getitem, dotted_key.split("."), cfg)
