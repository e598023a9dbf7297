"""Batch prediction of files and directories, for ``afa-d2 predict``."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from ..data.file_matching import assign_image_names, walk_files
from ..data.readers.images import IMAGE_SUFFIXES
from ..data.readers.video import VIDEO_SUFFIXES, is_video
from ..data.readers.volumes import VOLUME_SUFFIXES, is_volume, list_volume_files
from ..utils.errors import UserError, format_truncated_list
from ..utils.file_io import OutputDirectory
from ..utils.option_checks import reject_option
from .annotation_export import AnnotationExporter, SavedMask
from .ensemble import match_ensemble_files
from .jobs.base import JobContext, PredictionJob, SequentialJob
from .jobs.image import ImageJob, run_image_jobs
from .jobs.raster import RasterJob
from .jobs.video import VideoJob
from .jobs.volume import VolumeJob
from .rasters import open_as_raster
from .writers import UNFINISHED_MARKER_NAME, PredictionWriter

logger = logging.getLogger(__name__)


def predict_files(
    writer: PredictionWriter,
    inputs: Sequence[Path],
    output_directory: Path,
    ensemble_directory: Path | None = None,
    overwrite: bool = False,
    annotation_formats: Sequence[str] = (),
    outline_tolerance: float = 0.0,
) -> list[str]:
    """Predict images, videos and volumes, and write their outputs.

    Outputs that an earlier call wrote from the same input, weights and settings are not recomputed.

    Args:
        writer: the predictor and the output options.
        inputs: files, and directories that are searched recursively.
        output_directory: locked for the duration of the call.
        ensemble_directory: contains the ensemble member's image for each input.
        overwrite: also replace files that an earlier call did not write.
        annotation_formats: some of `ANNOTATION_FORMATS`, to export each image's mask in.
        outline_tolerance: in pixels, for simplifying labelme's polygons.

    Returns:
        An error message for each input that failed. The other inputs are still processed.
    """
    input_paths = _list_input_files(inputs, output_directory)
    if not input_paths:
        raise UserError(
            f"There are no images, videos or volumes in {format_truncated_list(inputs)}."
        )
    if annotation_formats and writer.predictor.task != "sem_seg":
        reject_option("--also", "it needs a segmentation model, and this is a boundary model")
    if annotation_formats and all(is_video(path) or is_volume(path) for path in input_paths):
        reject_option("--also", "it applies to images, and every input is a video or a volume")
    with ExitStack() as stack:
        try:
            stack.enter_context(OutputDirectory(output_directory).lock())
        except UserError as error:
            raise UserError(
                f"Another process is writing to {output_directory}. Wait for it, or give another "
                "--output."
            ) from error
        # The output index is read under the lock, so that it has all of the last process's outputs.
        outputs = OutputDirectory(output_directory, "predict", overwrite=overwrite)
        context = JobContext(writer, outputs, settings_digest=writer.compute_digest())
        jobs = _create_jobs(context, input_paths, ensemble_directory)
        exporter = AnnotationExporter(
            annotation_formats, writer.predictor.label_space, outputs, outline_tolerance
        )
        _check_output_paths(jobs, exporter, outputs)

        outputs.write(
            UNFINISHED_MARKER_NAME, "afa-d2 predict is running here, or stopped. Run it again.\n"
        )
        errors = _run_jobs(jobs, context)
        errors += exporter.export_masks(_list_saved_masks(jobs))
        outputs.remove(UNFINISHED_MARKER_NAME)
        _log_summary(jobs, outputs.directory)
        return errors


def _list_input_files(inputs: Sequence[Path], output_directory: Path) -> list[Path]:
    """Expand the directories among ``inputs``, without duplicates and without earlier outputs."""
    real_output_directory = Path(os.path.realpath(output_directory))
    paths = []
    for input_path in inputs:
        if not input_path.is_dir():
            paths.append(input_path)
            continue
        contains_outputs = input_path.resolve() in real_output_directory.parents
        for path in walk_files(input_path, IMAGE_SUFFIXES | VIDEO_SUFFIXES | VOLUME_SUFFIXES):
            if contains_outputs and real_output_directory in Path(os.path.realpath(path)).parents:
                continue
            paths.append(path)
    unique_paths = {os.path.abspath(path): path for path in paths}
    return list(unique_paths.values())


def _create_jobs(
    context: JobContext, input_paths: list[Path], ensemble_directory: Path | None
) -> list[PredictionJob]:
    names = assign_image_names(input_paths)
    ensemble_paths = {}
    if ensemble_directory:
        candidate_paths = walk_files(ensemble_directory)
        ensemble_paths = match_ensemble_files(input_paths, candidate_paths, ensemble_directory)
    supports_rasters = context.writer.predictor.task == "sem_seg" and not ensemble_paths
    jobs: list[PredictionJob] = []
    for path, name in zip(input_paths, names, strict=True):
        job_class: type[PredictionJob]
        if is_video(path):
            job_class = VideoJob
        elif is_volume(path):
            job_class = VolumeJob
        elif supports_rasters and open_as_raster(path):
            job_class = RasterJob
        else:
            job_class = ImageJob
        jobs.append(job_class(context, path, name, ensemble_paths.get(path)))
    return jobs


def _check_output_paths(
    jobs: Sequence[PredictionJob], exporter: AnnotationExporter, outputs: OutputDirectory
) -> None:
    """Raise `UserError` if an output would replace an input or a file that is not writable."""
    output_paths = [path for job in jobs for path in job.list_output_paths()]
    output_paths += exporter.list_shared_paths()
    for job in filter(_has_image_mask, jobs):
        output_paths += exporter.get_per_image_paths(job.list_output_paths()[-1]).values()

    input_paths = [job.input_path for job in jobs]
    input_paths += [job.ensemble_path for job in jobs if job.ensemble_path]
    input_files = [file for path in input_paths for file in list_volume_files(path)]
    inputs_by_id = {_get_file_id(file): file for file in input_files if os.path.exists(file)}
    for path in output_paths:
        overwritten_input = inputs_by_id.get(_get_file_id(outputs.directory / path))
        if overwritten_input:
            raise UserError(f"A result would overwrite {overwritten_input}. Give another --output.")
    outputs.check_writable(output_paths)


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and the inode, which are equal for links to one file, or None if absent."""
    if not os.path.exists(path):
        return None
    status = path.stat()
    return status.st_dev, status.st_ino


def _run_jobs(jobs: Sequence[PredictionJob], context: JobContext) -> list[str]:
    """Run the images, then the videos and volumes, then the rasters. Return the error messages."""
    image_jobs = [job for job in jobs if isinstance(job, ImageJob)]
    sequential_jobs: list[SequentialJob] = []
    sequential_jobs += [job for job in jobs if isinstance(job, VideoJob | VolumeJob)]
    sequential_jobs += [job for job in jobs if isinstance(job, RasterJob)]
    run_image_jobs(image_jobs, context)
    for job in sequential_jobs:
        try:
            job.run()
        except UserError as error:
            job.record_failure(error)
    return [job.error_message for job in [*image_jobs, *sequential_jobs] if job.error_message]


def _has_image_mask(job: PredictionJob) -> bool:
    return isinstance(job, ImageJob | RasterJob)


def _list_saved_masks(jobs: Sequence[PredictionJob]) -> list[SavedMask]:
    return [
        SavedMask(job.list_output_paths()[-1], job.input_path, job.source_digest)
        for job in jobs
        if _has_image_mask(job) and job.error_message is None
    ]


def _log_summary(jobs: Sequence[PredictionJob], output_directory: Path) -> None:
    success_count = sum(job.error_message is None for job in jobs)
    skipped_count = sum(job.is_skipped for job in jobs)
    summary = f"Predicted {success_count} of {len(jobs)} inputs into {output_directory}."
    if skipped_count:
        summary += f" {skipped_count} were there already."
    logger.info("%s", summary)
