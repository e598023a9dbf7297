"""Logging to the terminal and to a run's log file."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from tqdm import tqdm

from .distributed import comm
from .errors import UserError


def suppress_library_warnings() -> None:
    # Pillow warns from half of its pixel limit on, and such images are supported.
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    warnings.filterwarnings("ignore", "Dataset has no geotransform|The given matrix is equal to")


class _TqdmHandler(logging.StreamHandler):
    """Prints above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        with tqdm.external_write_mode(self.stream):
            super().emit(record)


@contextmanager
def configure_logging(path: Path | None = None) -> Iterator[None]:
    """Print the main process's log. With a ``path``, add timestamps and append to that file too."""
    handlers = _build_handlers(path) if comm.is_main_process() else [logging.NullHandler()]
    loggers = [logging.getLogger(name) for name in ("afa_d2", "detectron2")]
    previous_settings = [(x.handlers, x.level, x.propagate) for x in loggers]
    for logger in loggers:
        logger.handlers = list(handlers)
        logger.propagate = False
        logger.setLevel(logging.INFO)
    try:
        yield
    except UserError as error:
        for file_handler in handlers[1:]:  # the command line prints it to the terminal
            file_handler.handle(logging.makeLogRecord({"msg": f"error: {error}"}))
        raise
    finally:
        for logger, settings in zip(loggers, previous_settings, strict=True):
            logger.handlers, level, logger.propagate = settings
            logger.setLevel(level)
        for handler in handlers:
            handler.close()


def _build_handlers(path: Path | None) -> list[logging.Handler]:
    handlers: list[logging.Handler] = [_TqdmHandler(sys.stdout)]
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        handlers.append(logging.FileHandler(path, encoding="utf-8", errors="backslashreplace"))
        for handler in handlers:
            handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s", "%m/%d %H:%M:%S"))
    return handlers
