"""Export as a ``torch.export`` program, which runs with PyTorch alone."""

import io
import json

import torch

from .graph import ExportGraph
from .verification import check_graph


def serialize_program(graph: ExportGraph) -> bytes:
    """Return the bytes of a ``.pt2`` file, after reloading it and comparing it with ``graph``."""
    example_input = torch.from_numpy(graph.convert_to_input(graph.generate_example_images()))
    dynamic_shapes = (graph.get_dynamic_axes(example_input),)
    with torch.no_grad():
        program = torch.export.export(graph, (example_input,), dynamic_shapes=dynamic_shapes)
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # contains local paths
    label_space = graph.predictor.label_space
    extra_files = {
        "class_names": json.dumps(label_space.names),
        "class_colors": json.dumps(label_space.colors),
    }
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files=extra_files)
    content = buffer.getvalue()
    reloaded = torch.export.load(io.BytesIO(content)).module()
    check_graph(graph, lambda inputs: reloaded(torch.from_numpy(inputs)).numpy(), "the program")
    return content
