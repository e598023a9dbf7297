"""ONNX export: the network with its pre- and postprocessing, and the predictor's metadata."""

import json
import logging
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from ...data.label_space import serialize_label_space
from ...data.resize import compute_working_size
from ...utils.errors import UserError
from ..backends.onnx import (
    EXPORT_FORMAT_VERSION,
    METADATA_KEY,
    NETWORK_INPUT_NAME,
    NETWORK_NODE_PREFIX,
    NETWORK_OUTPUT_NAME,
    build_onnx_predictor,
)
from ..backends.runtimes import import_onnxruntime, list_installed_runtimes, open_session
from .graph import ExportGraph
from .verification import check_graph, check_predictor

# The config keys that inference reads, by node.
_STORED_CONFIG_KEYS = {
    "DATALOADER": ["NUM_WORKERS"],
    "DATASETS": ["TRAIN"],
    "INPUT": ["MAX_SIZE_TEST", "MIN_SIZE_TEST", "RANGES"],
    "TEST": ["FLIP", "SCALES", "SEGFIX", "TILE_SIZE"],
}


class OnnxExporter:
    """Traces the three parts of an `ExportGraph`, and serializes them as one ONNX model.

    Attributes:
        network: the ``onnx.ModelProto`` of the network, without pre- and postprocessing.
    """

    def __init__(self, graph: ExportGraph) -> None:
        if not all(map(find_spec, ("onnx", "onnxruntime", "onnxscript"))):
            raise UserError(
                "Exporting needs more packages: pip install onnx onnxruntime onnxscript"
            )
        import_onnxruntime()  # before the exporter imports it with telemetry enabled
        self.graph = graph
        image = torch.from_numpy(graph.convert_to_input(graph.generate_example_images()))
        pixels = graph.prepare(image).contiguous()
        self._preprocessing = self._trace_module(
            graph.prepare, {graph.input_name: image}, NETWORK_INPUT_NAME
        )
        self.network = self._trace_module(
            graph.network, {NETWORK_INPUT_NAME: pixels}, NETWORK_OUTPUT_NAME
        )
        postprocessing_inputs = {
            NETWORK_OUTPUT_NAME: graph.network(pixels),
            NETWORK_INPUT_NAME: pixels,
            graph.input_name: image,
        }
        self._postprocessing = self._trace_module(
            graph.finish, postprocessing_inputs, graph.output_name
        )

    def serialize(self, network: Any = None) -> bytes:
        """Return the bytes of the ONNX file.

        Args:
            network: an ``onnx.ModelProto`` that replaces `network`, such as a quantized one.
        """
        from onnx import compose, helper

        def add_prefix(part: Any, prefix: str) -> Any:
            return compose.add_prefix_graph(
                part.graph, prefix, rename_inputs=False, rename_outputs=False
            )

        preprocessing = add_prefix(self._preprocessing, "prepare/")
        network_graph = add_prefix(network or self.network, NETWORK_NODE_PREFIX)
        postprocessing = add_prefix(self._postprocessing, "finish/")
        merged = helper.make_graph([], "afa_d2", preprocessing.input, postprocessing.output)
        for part in (preprocessing, network_graph, postprocessing):
            merged.node.extend(part.node)
            merged.initializer.extend(part.initializer)
        merged.value_info.extend([*network_graph.input, *network_graph.output])
        # The parts reuse symbolic dimension names, which would declare unrelated sizes to be equal.
        for value_info in [*merged.input, *merged.value_info, *merged.output]:
            for axis, dimension in enumerate(value_info.type.tensor_type.shape.dim):
                if dimension.dim_param:
                    dimension.dim_param = f"{value_info.name}_{axis}"
        proto = helper.make_model(
            merged,
            producer_name="afa_d2",
            opset_imports=self.network.opset_import,
            ir_version=self.network.ir_version,
        )
        properties = {key: json.dumps(value) for key, value in self._build_metadata().items()}
        helper.set_model_props(proto, properties)
        return proto.SerializeToString()

    def serialize_and_verify(self) -> bytes:
        """Serialize, and compare with PyTorch: the whole graph, and a predictor in each runtime."""
        content = self.serialize()
        check_graph(
            self.graph, open_session(content, "onnxruntime", force_float32=True), "the whole graph"
        )
        for runtime in list_installed_runtimes():
            opts = ["MODEL.RUNTIME", runtime, "MODEL.PRECISION", "float32"]
            check_predictor(self.graph, build_onnx_predictor(content, opts), runtime)
        return content

    def _trace_module(self, module: nn.Module, inputs: dict[str, Tensor], output_name: str) -> Any:
        for logger_name in ("torch.onnx", "onnxscript"):
            logging.getLogger(logger_name).setLevel(logging.ERROR)
        with torch.no_grad():
            program = torch.onnx.export(
                module,
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=[output_name],
                dynamic_shapes=tuple(map(self.graph.get_dynamic_axes, inputs.values())),
                dynamo=True,
                verbose=False,
            )
        assert program is not None
        proto = program.model_proto
        for node in proto.graph.node:
            del node.metadata_props[:]  # stack traces, which contain local paths
        return proto

    def _build_metadata(self) -> dict[str, Any]:
        """Return the file's ``metadata_props``. All keys are part of the stored format."""
        predictor = self.graph.predictor
        cfg = predictor.cfg
        fixed_size = self.graph.options.size
        if fixed_size:
            fixed_size = compute_working_size(
                fixed_size, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
            )
        pixel_mean = predictor.model.pixel_mean.flatten().tolist()
        classes = serialize_label_space(predictor.label_space)
        return {
            "class_names": classes["class_names"],
            "class_colors": classes["class_colors"],
            "band_ranges": predictor.ranges,
            METADATA_KEY: {
                "format": EXPORT_FORMAT_VERSION,
                "config": _extract_inference_config(cfg),
                "fixed_size": fixed_size,
                "filler": pixel_mean[::-1] if cfg.INPUT.FORMAT == "BGR" else pixel_mean,
                "task": predictor.backend.task,
                "is_softmax": predictor.backend.is_softmax,
                "tile_grid": predictor.backend.tile_alignment,
                "padded_to": predictor.backend.padding_multiple,
                **classes,
            },
        }


def _extract_inference_config(cfg: Any) -> dict[str, dict[str, Any]]:
    config = {}
    for node, keys in _STORED_CONFIG_KEYS.items():
        config[node] = {key: cfg[node][key] for key in keys}
    # Dataset names with "@" contain local paths.
    config["DATASETS"]["TRAIN"] = [name for name in cfg.DATASETS.TRAIN if "@" not in name]
    config["MODEL"] = {"DEVICE": "cpu", "PRECISION": "auto", "RUNTIME": "auto"}
    return config
