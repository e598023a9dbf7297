"""CPU runtimes for an ONNX graph with one input and one output: OpenVINO and ONNX Runtime."""

import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from ...utils.errors import UserError

Session = Callable[[np.ndarray], np.ndarray]

_OPENVINO_CONVERTER_MODULE = "openvino.tools.ovc"


def list_installed_runtimes() -> list[str]:
    """Return the names of the installed runtimes, fastest first."""
    return [name for name in _SESSION_FACTORIES if find_spec(name)]


def resolve_runtime(name: str) -> str:
    """Return the installed runtime that the ``MODEL.RUNTIME`` value ``name`` selects."""
    supported = list(_SESSION_FACTORIES)
    if name != "auto" and name not in supported:
        raise UserError(f"MODEL.RUNTIME is {name!r}; set it to auto, {' or '.join(supported)}.")
    installed = list_installed_runtimes()
    if name == "auto":
        name = installed[0] if installed else supported[0]
    if name not in installed:
        raise UserError(f"An exported model needs a runtime: pip install {name}")
    return name


def open_session(graph: bytes, runtime: str, force_float32: bool) -> Session:
    """Compile a graph, and return a function from its input to its output.

    Args:
        graph: a serialized ONNX model.
        runtime: "openvino" or "onnxruntime".
        force_float32: if false, OpenVINO computes in 16 bits on CPUs where that is faster.
    """
    thread_setting = os.environ.get("OMP_NUM_THREADS", "")
    thread_count = int(thread_setting) if thread_setting.isdecimal() else 0  # 0 is automatic
    return _SESSION_FACTORIES[runtime](graph, force_float32, thread_count)


@cache
def get_openvino_core() -> Any:
    """Return the process's only ``openvino.Core``, which is never destroyed.

    Destroying the last one unloads the CPU plugin and the signal stack that the plugin installed,
    after which Ctrl-C causes a segmentation fault.
    """
    # openvino imports its optional converter, which reports the import to Google Analytics. A None
    # entry makes that import fail.
    converter = sys.modules.setdefault(_OPENVINO_CONVERTER_MODULE, None)  # type: ignore[arg-type]
    try:
        import openvino
    finally:
        if converter is None:
            del sys.modules[_OPENVINO_CONVERTER_MODULE]
    return openvino.Core()


def import_onnxruntime() -> Any:
    """Import onnxruntime without telemetry, which must be disabled before the first import."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def _open_openvino_session(graph: bytes, force_float32: bool, thread_count: int) -> Session:
    core = get_openvino_core()
    # Pinned threads would block the first cores for the I/O threads.
    options: dict[str, Any] = {"INFERENCE_NUM_THREADS": thread_count, "ENABLE_CPU_PINNING": False}
    if force_float32:
        options["INFERENCE_PRECISION_HINT"] = "f32"
    compiled_model = core.compile_model(core.read_model(graph), "CPU", options)
    request = compiled_model.create_infer_request()
    lock = threading.Lock()

    def run_inference(pixels: np.ndarray) -> np.ndarray:
        with lock:
            return request.infer([pixels], share_inputs=True)[0]

    return run_inference


def _open_onnxruntime_session(graph: bytes, force_float32: bool, thread_count: int) -> Session:
    onnxruntime = import_onnxruntime()
    onnxruntime.disable_telemetry_events()  # the Windows telemetry
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    # Spinning threads would take CPU time from the I/O threads.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    input_name = session.get_inputs()[0].name
    return lambda pixels: session.run(None, {input_name: pixels})[0]


_SESSION_FACTORIES = {"openvino": _open_openvino_session, "onnxruntime": _open_onnxruntime_session}
