"""End-to-end ``afa-d2 predict``: a cold start, 2,000 image files, a video, and large photos.

    python -m benchmarks.pipeline DATA_ROOT WEIGHTS... [--cases cold folder video photos]

The inputs are built from CamVid's val frames. Each stage's throughput is measured in isolation, on
one core.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import av
from PIL import Image

import afa_d2
from afa_d2.data import read_image
from afa_d2.data.readers.video import VideoReader, VideoWriter
from afa_d2.inference.writers import PredictionWriter
from afa_d2.utils.file_io import OutputDirectory
from afa_d2.visualization.drawing import encode_image

FILE_COUNT = 2000
VIDEO_FRAME_COUNT = 909
VIDEO_FPS = 30
PHOTO_COUNT = 6


class Duration(NamedTuple):
    wall_seconds: float
    cpu_seconds: float


class PipelineBenchmark:
    """The benchmark cases for one model."""

    def __init__(self, weights, frame_paths, work_directory):
        """
        Args:
            weights: the value of ``--weights``.
            frame_paths: the image files from which the inputs are built.
            work_directory: an empty directory for inputs and outputs.
        """
        self.weights = weights
        self.frame_paths = frame_paths
        self.work_directory = work_directory

    def run_cold_start(self):
        print(f"one image from a cold start: {self._measure_startup().wall_seconds:.2f} s")

    def run_image_files(self):
        input_directory = self._create_directory()
        for index, path in enumerate(islice(cycle(self.frame_paths), FILE_COUNT)):
            (input_directory / f"{index}{path.suffix}").write_bytes(path.read_bytes())
        predictor = self._load_single_threaded()
        output_directory = OutputDirectory(self._create_directory(), "timing")

        def write_result(item):
            index, result = item
            output_directory.write(f"{index}.jpg", encode_image(result.draw_preview(), "JPEG"))
            _write_mask(output_directory, f"{index}.png", predictor, result)

        throughputs = {}
        throughputs["reading"], images = _measure_throughput(read_image, self.frame_paths)
        predictor(images[0])  # warmup
        throughputs["predicting"], results = _measure_throughput(predictor, images)
        throughputs["writing"], _ = _measure_throughput(write_result, enumerate(results))
        self._report_throughput(f"{FILE_COUNT} files", input_directory, FILE_COUNT, throughputs)

    def run_video(self):
        video_path = self.work_directory / "val.mp4"
        images = [read_image(path) for path in self.frame_paths]
        _write_video(video_path, images)
        predictor = self._load_single_threaded()
        output_directory = OutputDirectory(self._create_directory(), "timing")
        predictor(images[0])  # warmup

        def predict_frame(item):
            image, timestamp = item
            return predictor(image), timestamp

        throughputs = {}
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [max(cores)])  # FFmpeg would otherwise use every core
        overlay_path = self.work_directory / "overlay.mp4"
        with VideoReader(video_path) as reader, VideoWriter(overlay_path, reader) as writer:

            def write_frame(item):
                result, timestamp = item
                _write_mask(output_directory, f"{timestamp.start}.png", predictor, result)
                writer.write(result.draw_preview(legend="all"), timestamp)

            throughputs["decoding"], frames = _measure_throughput(lambda x: x, islice(reader, 200))
            throughputs["predicting"], results = _measure_throughput(predict_frame, frames)
            throughputs["writing and encoding"], _ = _measure_throughput(write_frame, results)
        os.sched_setaffinity(0, cores)
        title = f"a video of {VIDEO_FRAME_COUNT / VIDEO_FPS:.1f} s"
        self._report_throughput(title, video_path, VIDEO_FRAME_COUNT, throughputs)

    def run_photos(self):
        input_directory = self._create_directory()
        stride = len(self.frame_paths) // PHOTO_COUNT
        for path in self.frame_paths[::stride][:PHOTO_COUNT]:
            image = Image.open(path).resize((4000, 3000), Image.Resampling.BICUBIC)
            image.save(input_directory / f"{path.stem}.jpg", quality=92)
        first_path = next(input_directory.iterdir())
        # Subtracting a one-image run removes the startup time.
        differences = [
            self._time_command(input_directory).cpu_seconds
            - self._time_command(first_path).cpu_seconds
            for _ in range(2)
        ]
        seconds_per_photo = statistics.mean(differences) / (PHOTO_COUNT - 1)
        print(f"a 12-megapixel photo: {seconds_per_photo:.2f} CPU-seconds")

    def _create_directory(self):
        return Path(tempfile.mkdtemp(dir=self.work_directory))

    def _load_single_threaded(self):
        os.environ["OMP_NUM_THREADS"] = "1"
        predictor = afa_d2.load(self.weights)
        del os.environ["OMP_NUM_THREADS"]
        return predictor

    def _time_command(self, input_path):
        command = [Path(sys.executable).with_name("afa-d2"), "predict", "--weights", self.weights]
        command += [input_path, "--output", self._create_directory()]
        cpu_start = _get_child_cpu_seconds()
        wall_start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return Duration(time.perf_counter() - wall_start, _get_child_cpu_seconds() - cpu_start)

    def _measure_startup(self):
        durations = [self._time_command(self.frame_paths[0]) for _ in range(3)]
        return Duration(
            wall_seconds=statistics.median(x.wall_seconds for x in durations),
            cpu_seconds=statistics.median(x.cpu_seconds for x in durations),
        )

    def _report_throughput(self, title, input_path, image_count, stage_throughputs):
        total = self._time_command(input_path)
        startup = self._measure_startup()
        wall_seconds = total.wall_seconds - startup.wall_seconds
        core_count = (total.cpu_seconds - startup.cpu_seconds) / wall_seconds
        throughput = image_count / wall_seconds
        efficiency = throughput / min(stage_throughputs.values())
        stages = ", ".join(f"{name} {value:.0f}" for name, value in stage_throughputs.items())
        print(
            f"{title}: {total.wall_seconds:.1f} s; after startup, {throughput:.0f} images/s on "
            f"{core_count:.2f} cores, {efficiency:.0%} of the slowest stage ({stages})"
        )


def _get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _measure_throughput(function, items):
    """Map ``function`` over ``items``, and return the items per second and the results."""
    start = time.perf_counter()
    results = list(map(function, items))
    return len(results) / (time.perf_counter() - start), results


def _write_mask(output_directory, name, predictor, result):
    output_directory.write(name, *PredictionWriter(predictor).encode(result, None))


def _write_video(path, images):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", VIDEO_FPS, {"preset": "veryfast"})
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        for image in islice(cycle(images), VIDEO_FRAME_COUNT):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())


CASES = {
    "cold": PipelineBenchmark.run_cold_start,
    "folder": PipelineBenchmark.run_image_files,
    "video": PipelineBenchmark.run_video,
    "photos": PipelineBenchmark.run_photos,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_root", type=Path)
    parser.add_argument("weights", nargs="+")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    frame_paths = sorted((args.data_root / "CamVid/val").iterdir())
    for weights in args.weights:
        print(weights)
        for case in args.cases:
            with tempfile.TemporaryDirectory() as work_directory:
                CASES[case](PipelineBenchmark(weights, frame_paths, Path(work_directory)))


if __name__ == "__main__":
    main()
