"""A training run's output directory: which files belong to the run, and where it resumes."""

import json
import logging
import re
from contextlib import suppress
from pathlib import Path

from ..checkpoint.format import Checkpoint, read_checkpoint
from ..utils.constants import BEST_CHECKPOINT, FINAL_CHECKPOINT
from ..utils.errors import UserError
from ..utils.file_io import OutputDirectory, find_free_name

logger = logging.getLogger(__name__)

LAST_CHECKPOINT_FILE = "last_checkpoint"
METRICS_FILE = "metrics.json"


def format_checkpoint_name(iteration_count: int) -> str:
    """Return Detectron2's file name, which has the last iteration's index."""
    return f"model_{iteration_count - 1:07d}.pth"


class RunDirectory(OutputDirectory):
    def __init__(self, path: str | Path, overwrite: bool = False) -> None:
        super().__init__(path, "train", overwrite=overwrite)

    def read_latest_checkpoint(self, quiet: bool = False) -> Checkpoint | None:
        """Return the intact checkpoint with the most iterations.

        The files themselves are read, since SIGKILL may arrive before ``last_checkpoint`` is set.
        """
        final_names = [FINAL_CHECKPOINT] if (self.directory / FINAL_CHECKPOINT).exists() else []
        candidates, errors = [], []
        # A run that was extended has numbered checkpoints after its final one.
        for names in (final_names, self._list_numbered_checkpoints()[::-1]):
            for name in names:
                try:
                    candidates.append(self._read_resumable_checkpoint(name))
                    break
                except UserError as error:
                    if not quiet:
                        logger.warning("Skipping a checkpoint: %s", error)
                    errors.append(error)
        if errors and not candidates and not self.overwrite:
            raise UserError(f"{self.directory} has no checkpoint to resume from. {errors[0]}")
        return max(candidates, key=lambda checkpoint: checkpoint.content["updates"], default=None)

    def check_new_run(self, resume: bool) -> None:
        """With ``resume``, a run that ended before its first checkpoint may be started again."""
        if self.overwrite:
            return
        checkpoint_paths = sorted(self.directory.glob("model_*.pth"))
        metrics_path = self.directory / METRICS_FILE
        has_metrics = metrics_path.exists() and metrics_path.stat().st_size > 0
        if checkpoint_paths and resume:
            raise UserError(
                f"{checkpoint_paths[0]} has no optimizer state to resume from, and a new run would "
                "replace it. Fine-tune from it, with MODEL.WEIGHTS and another OUTPUT_DIR."
            )
        if checkpoint_paths or (has_metrics and not resume):
            raise UserError(
                f"{self.directory} already holds a run. Pass --resume to continue it, another "
                "OUTPUT_DIR to start a new one, or --overwrite to replace it."
            )
        self.check_writable([LAST_CHECKPOINT_FILE])

    def clear(self) -> None:
        """Remove the run that ``--overwrite`` replaces, so that no checkpoint of it is resumed."""
        event_files = [path.name for path in self.directory.glob("events.out.tfevents.*")]
        for name in (*self._list_checkpoint_files(), METRICS_FILE, "plan.txt", *event_files):
            self.remove(name)

    def register_resumed_files(self, latest: Checkpoint) -> Checkpoint | None:
        """Take ownership of the run's files, damaged ones too, and return its best checkpoint."""
        best = None
        for name, required_key in ((BEST_CHECKPOINT, "score"), (FINAL_CHECKPOINT, "optimizer")):
            if not (self.directory / name).exists():
                continue
            try:
                checkpoint = read_checkpoint(self.directory / name)
            except UserError as error:
                if name == BEST_CHECKPOINT:
                    logger.warning("%s The next validation replaces it.", error)
                continue
            has_same_run = checkpoint.content.get("run") == latest.content.get("run")
            is_from_run = has_same_run and required_key in checkpoint.content
            if not is_from_run and not self.overwrite:
                raise UserError(
                    f"{checkpoint.path} is not from the run that {latest.path} is from, and would "
                    "be replaced. Move it, or pass --overwrite."
                )
            if is_from_run and name == BEST_CHECKPOINT:
                best = checkpoint
        for name in self._list_checkpoint_files():
            self.register_existing(name)
        config_path = self.directory / "config.yaml"
        if config_path.is_file() and config_path.read_bytes() == latest.content["config"].encode():
            self.register_existing(config_path.name)
        return best

    def has_logged(self, iteration_count: int) -> bool:
        """Return whether the metrics of the last iteration, which follow its validation, exist."""
        with suppress(IndexError, OSError, ValueError):
            last_row = json.loads((self.directory / METRICS_FILE).read_bytes().splitlines()[-1])
            return last_row.get("iteration") == iteration_count - 1
        return False

    def save_config(self, text: str) -> None:
        name = find_free_name(self.is_writable, "config", suffix=".yaml")
        self.write(name, text)
        if name != "config.yaml":
            logger.info("config.yaml is not this run's file, so its config is saved as %s.", name)

    def save_text(self, stem: str, text: str) -> None:
        if text:
            self.write(find_free_name(self.is_writable, stem, suffix=".txt"), text)

    def record_checkpoint(self, name: str, max_count: int) -> None:
        """Update Detectron2's ``last_checkpoint``, and delete the oldest numbered checkpoints.

        Args:
            name: the checkpoint that was just saved.
            max_count: of numbered checkpoints. 0 keeps all.
        """
        self.write(LAST_CHECKPOINT_FILE, name)
        # Files with higher numbers are damaged ones that a resumed run has yet to replace.
        names = [
            x for x in self._list_numbered_checkpoints() if name == FINAL_CHECKPOINT or x <= name
        ]
        for old_name in names[:-max_count] if max_count > 0 else ():
            self.remove(old_name)

    def _read_resumable_checkpoint(self, name: str) -> Checkpoint:
        checkpoint = read_checkpoint(self.directory / name)
        if not {"optimizer", "updates"} <= checkpoint.content.keys():
            raise UserError(f"{checkpoint.path} holds no training state of afa_d2.Trainer.")
        return checkpoint

    def _list_numbered_checkpoints(self) -> list[str]:
        names = (path.name for path in self.directory.glob("model_*.pth"))
        return sorted(name for name in names if re.fullmatch(r"model_\d{7}\.pth", name))

    def _list_checkpoint_files(self) -> list[str]:
        numbered_names = self._list_numbered_checkpoints()
        return [*numbered_names, FINAL_CHECKPOINT, BEST_CHECKPOINT, LAST_CHECKPOINT_FILE]
