"""Accuracy and latency on CamVid, from an RGB array to labels, on one core.

    python -m benchmarks.deployment DATA_ROOT WORK RUN...

Each RUN is the output directory of a model trained on WORK/camvid. The checkpoints of
`benchmarks.smp_rival` are read from WORK; an architecture without one is timed but not evaluated.
The models are interleaved on each timed frame, so that drift in CPU speed affects all equally.
"""

import argparse
import io
import os
import statistics
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import afa_d2
from afa_d2.data import read_image
from afa_d2.data.formats.registration import resolve_dataset_name
from afa_d2.evaluation import build_evaluator
from afa_d2.inference.backends.runtimes import get_openvino_core
from afa_d2.inference.logits import Logits
from afa_d2.visualization.tables import format_table

from .real_data import add_data_arguments, prepare_real_datasets
from .smp_rival import ARCHITECTURES, SmpModel
from .timing import describe_hardware, measure_seconds

TIMED_FRAME_COUNT = 20


def load_afa_pipelines(run_directory, dataset_directory):
    """Export a run's best checkpoint, and return an image-to-labels function for each backend.

    Args:
        run_directory: contains ``model_best.pth``, and receives the ONNX files.
        dataset_directory: the calibration data for INT8 quantization of a student model.
    """
    checkpoint_path = run_directory / "model_best.pth"
    float_path = run_directory / "model.onnx"
    int8_path = run_directory / "int8.onnx"
    is_student = bool(afa_d2.load(checkpoint_path).cfg.DISTILL.TEACHER)
    if not float_path.exists():
        afa_d2.export(checkpoint_path, float_path)
    predictors = {"OpenVINO": afa_d2.load(float_path)}
    if is_student:
        if not int8_path.exists():
            afa_d2.export(checkpoint_path, int8_path, int8=dataset_directory)
        # Export writes the float32 model if no INT8 candidate qualifies.
        if int8_path.stat().st_size < 0.99 * float_path.stat().st_size:
            predictors["OpenVINO, INT8"] = afa_d2.load(int8_path)
        predictors["ONNX Runtime"] = afa_d2.load(float_path, ["MODEL.RUNTIME", "onnxruntime"])
        predictors["PyTorch"] = afa_d2.load(checkpoint_path)
    return {
        f"{run_directory.name}: {backend}": partial(_predict_labels, predictor)
        for backend, predictor in predictors.items()
    }


def _predict_labels(predictor, image):
    return predictor(image).labels


class _SmpExportWrapper(nn.Module):
    """Adds normalization and padding for a fixed image size to an `SmpModel`'s network."""

    def __init__(self, model, height, width):
        super().__init__()
        self.model = model
        self.padding = (0, -width % 32, 0, -height % 32)

    def forward(self, image):
        images = image.permute(2, 0, 1)[None].float()
        images = (images - self.model.pixel_mean) / self.model.pixel_std
        return self.model.net(F.pad(images, self.padding))


def build_smp_pipeline(architecture, checkpoint_path, dataset_directory, label_space, size):
    """Return an image-to-labels function: a static OpenVINO graph, then afa_d2's argmax.

    Args:
        architecture: one of `ARCHITECTURES`.
        checkpoint_path: a state dict from `benchmarks.smp_rival`, or None for untrained weights.
        dataset_directory: determines the class count.
        label_space: the dataset's classes.
        size: (height, width) of the input images.
    """
    cfg = afa_d2.get_config("folder/afa_r18.yaml", ["DATASETS.FOLDER", dataset_directory])
    model = SmpModel(architecture, cfg)
    if checkpoint_path:
        model.load_state_dict(torch.load(checkpoint_path))

    height, width = size
    wrapper = _SmpExportWrapper(model, height, width).eval()
    example_image = torch.zeros(height, width, 3, dtype=torch.uint8)
    onnx_buffer = io.BytesIO()
    torch.onnx.export(wrapper, (example_image,), onnx_buffer, dynamo=False)
    core = get_openvino_core()
    graph = core.read_model(onnx_buffer.getvalue())
    request = core.compile_model(graph, "CPU", {"INFERENCE_NUM_THREADS": 1}).create_infer_request()

    def predict_labels(image):
        logits = request.infer([image], share_outputs=True)[0]
        return Logits.from_values(logits[0, :, :height, :width]).compute_labels(label_space)

    return predict_labels


def _find_longest_smp_run(work_directory, architecture):
    paths = work_directory.glob(f"smp_CamVid_{architecture}_*.pth")
    return max(paths, key=lambda path: float(path.stem.rpartition("_")[2]), default=None)


def _measure_median_ms(pipelines, frames):
    durations = {title: [] for title in pipelines}
    for frame in frames[:: len(frames) // TIMED_FRAME_COUNT]:
        for title, predict in pipelines.items():
            predict(frame)  # warm the CPU caches, which a deployed model does not share
            durations[title].append(measure_seconds(partial(predict, frame)))
    return {title: 1e3 * statistics.median(seconds) for title, seconds in durations.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_arguments(parser)
    parser.add_argument("runs", nargs="+", type=Path)
    args = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    camvid = prepare_real_datasets(args.data_root, args.work_directory)["CamVid"]
    evaluator = build_evaluator(resolve_dataset_name(camvid.directory, "test"))
    frames = {name: read_image(name) for name in evaluator.records}
    size = next(iter(frames.values())).shape[:2]

    pipelines = {}
    for architecture in reversed(ARCHITECTURES):
        checkpoint_path = _find_longest_smp_run(args.work_directory, architecture)
        name = checkpoint_path.stem if checkpoint_path else f"untrained {architecture}"
        pipelines[f"{name}: OpenVINO"] = build_smp_pipeline(
            architecture, checkpoint_path, camvid.directory, evaluator.label_space, size
        )
    for run_directory in args.runs:
        pipelines |= load_afa_pipelines(run_directory, camvid.directory)

    def compute_miou(predict):
        measurements = {
            name: evaluator.measure(record, predict(frames[name]))
            for name, record in evaluator.records.items()
        }
        return evaluator.summarise(measurements)["mIoU"]

    mious = {title: compute_miou(x) for title, x in pipelines.items() if "untrained" not in title}
    latencies = _measure_median_ms(pipelines, list(frames.values()))
    reference_ms = next(iter(latencies.values()))
    rows = [(title, mious.get(title), ms, reference_ms / ms) for title, ms in latencies.items()]
    print(describe_hardware())
    print(format_table(rows, ["model", "test mIoU", "ms", "speedup over first row"]))


if __name__ == "__main__":
    main()
