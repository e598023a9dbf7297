"""``afa-d2 compare``: training several configs over several seeds, and a table of their scores."""

import json
import logging
import math
import multiprocessing
import os
import statistics
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode

from ..config.defaults import IMAGENET_WEIGHTS
from ..config.io import dump_config, parse_config
from ..config.nodes import copy_config
from ..engine.config_loading import get_config
from ..engine.config_resolution import Purpose, read_initial_checkpoint, resolve_config
from ..engine.run_directory import METRICS_FILE
from ..engine.trainer import Trainer
from ..utils.dataset_names import get_display_name
from ..utils.errors import UserError
from ..utils.file_io import read_text, reserve_output_file
from ..visualization.tables import format_table

logger = logging.getLogger(__name__)


class _Run(NamedTuple):
    name: str
    cfg: CfgNode

    @property
    def result_path(self) -> Path:
        return Path(self.cfg.OUTPUT_DIR, "result.json")


def compare_configs(
    config_files: Sequence[str],
    seed_counts: Sequence[int],
    output_directory: Path,
    opts: Sequence[Any] = (),
    job_count: int = 1,
    overwrite: bool = False,
) -> None:
    """Train the runs that have no result yet, then log the table and save it as ``table.md``.

    Args:
        config_files: paths or packaged names.
        seed_counts: one number for all configs, or one for each. Seeds are counted from 1.
        output_directory: gets a subdirectory for each config and seed.
        opts: override every config.
        job_count: of concurrent runs, which share the CPU's threads.
        overwrite: replace a ``table.md`` that this command did not write.
    """
    if len(seed_counts) not in (1, len(config_files)):
        raise UserError(
            f"--seeds takes one number, or one for each of the {len(config_files)} configs; got "
            f"{len(seed_counts)}."
        )
    if min(*seed_counts, job_count) < 1:
        raise UserError(
            f"--jobs and --seeds must be >= 1, got {job_count} and {list(seed_counts)}."
        )
    names = [Path(path).stem for path in config_files]
    if len(set(names)) < len(names):
        raise UserError(
            f"The configs' file names identify their runs, and must differ; got {names}."
        )
    outputs = reserve_output_file(output_directory / "table.md", "compare", overwrite)
    seed_counts = list(seed_counts) * (len(config_files) // len(seed_counts))
    runs = [
        _prepare_run(name, get_config(path, opts), seed, output_directory)
        for name, path, seed_count in zip(names, config_files, seed_counts, strict=True)
        for seed in range(1, seed_count + 1)
    ]
    failures = _train_runs([run for run in runs if not run.result_path.exists()], job_count)
    table = _format_results([run for run in runs if run.result_path.exists()])
    outputs.write("table.md", f"{table}\n")
    logger.info("Scores after the last iteration, as mean ± standard deviation:\n%s", table)
    if failures:
        raise UserError("\n".join(["These runs failed, and are not in the table:", *failures]))


def _prepare_run(name: str, cfg: CfgNode, seed: int, output_directory: Path) -> _Run:
    run_directory = output_directory / name / f"seed_{seed}"
    cfg = copy_config(
        cfg,
        {"SEED": seed, "OUTPUT_DIR": str(run_directory), "MODEL.ARCHITECTURE_FROM_WEIGHTS": False},
    )
    stored_path = run_directory / "config.yaml"
    if stored_path.exists():
        resolved = resolve_config(cfg, Purpose.NEW_RUN, read_initial_checkpoint(cfg))
        local_opts = ["OUTPUT_DIR", cfg.OUTPUT_DIR, "MODEL.DEVICE", cfg.MODEL.DEVICE]
        expected = parse_config(dump_config(resolved), local_opts)
        if parse_config(read_text(stored_path), local_opts) != expected:
            raise UserError(f"{stored_path} is a run with other settings. Give another --output.")
    return _Run(name, cfg)


def _train_runs(runs: Sequence[_Run], job_count: int) -> list[str]:
    """Return a message for each run that failed."""
    thread_count = max(torch.get_num_threads() // job_count, 1)
    logger.info("Training %d runs, %d at a time; each has a log.txt.", len(runs), job_count)
    failures = []
    with ProcessPoolExecutor(job_count, multiprocessing.get_context("spawn")) as pool:
        directories = {pool.submit(_train_run, x, thread_count): x.cfg.OUTPUT_DIR for x in runs}
        try:
            for future in as_completed(directories):
                if isinstance(error := future.exception(), OSError | UserError):
                    failures.append(f"{directories[future]}: {error}")
                else:
                    logger.info("Finished %s: %s.", directories[future], future.result())
        finally:
            pool.shutdown(cancel_futures=True)
    return failures


def _train_run(run: _Run, thread_count: int) -> dict[str, float]:
    torch.set_num_threads(thread_count)
    with open(os.devnull, "w") as null_file, redirect_stdout(null_file):
        trainer = Trainer(run.cfg)
        trainer.resume_or_load(resume=True)
        results = trainer.train() or trainer.test(trainer.cfg, trainer.model)
    scores = {}
    for dataset_name, evaluator in trainer.state.evaluators.items():
        display_name = get_display_name(dataset_name)
        score = results[display_name].get(evaluator.primary_metric, math.nan)
        if not math.isnan(score):
            scores[f"{display_name} {evaluator.primary_metric}"] = score
    rows = map(json.loads, read_text(Path(run.cfg.OUTPUT_DIR, METRICS_FILE)).splitlines())
    iteration_seconds = [row["time"] for row in rows if "time" in row] or [math.nan]
    text = json.dumps({"scores": scores, "seconds": statistics.median(iteration_seconds)})
    reserve_output_file(run.result_path, "compare").write(run.result_path.name, text)
    return scores


def _format_results(runs: Sequence[_Run]) -> str:
    rows = []
    for name in dict.fromkeys(run.name for run in runs):
        config_runs = [run for run in runs if run.name == name]
        cfg = config_runs[0].cfg
        results = [json.loads(read_text(run.result_path)) for run in config_runs]
        weights = cfg.MODEL.WEIGHTS
        row = {
            "config": name,
            "start": {"": "random", IMAGENET_WEIGHTS: "ImageNet"}.get(weights, weights),
            "iterations": cfg.SOLVER.MAX_ITER,
            "s/iteration": f"{statistics.median(x['seconds'] for x in results):.2f}",
        }
        for column in results[0]["scores"]:
            row[column] = _format_scores([x["scores"].get(column, math.nan) for x in results])
        rows.append(row)
    columns = list(dict.fromkeys(column for row in rows for column in row))
    return format_table([list(map(row.get, columns)) for row in rows], columns)


def _format_scores(scores: Sequence[float]) -> str:
    """Format the mean and, for several seeds, the standard deviation and each score."""
    digits = 1 if max(scores) > 1 else 3  # boundary scores are fractions
    mean = f"{statistics.mean(scores):.{digits}f}"
    if len(scores) == 1:
        return mean
    values = ", ".join(f"{score:.{digits}f}" for score in scores)
    return f"{mean} ± {statistics.stdev(scores):.{digits}f} ({values})"
