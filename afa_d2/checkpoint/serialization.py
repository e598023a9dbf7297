"""Deserializing weights files: checksums are verified, and no pickled code runs."""

import os
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from detectron2.utils.file_io import PathManager

from ..utils.constants import BEST_CHECKPOINT, FINAL_CHECKPOINT
from ..utils.errors import UserError

_RUN_CHECKPOINTS = (BEST_CHECKPOINT, FINAL_CHECKPOINT)


def resolve_weights_path(path: str | Path) -> str:
    """Map a run directory to its best checkpoint, or else its final one; keep any other path."""
    directory = Path(os.path.expanduser(path))
    if not path or not os.path.isdir(directory):
        return str(path)
    for file_name in _RUN_CHECKPOINTS:
        if (directory / file_name).exists():
            return str(directory / file_name)
    others = sorted(directory.glob("*.pth"))
    remedy = f"a checkpoint file, such as {others[-1]}" if others else "a finished run's OUTPUT_DIR"
    raise UserError(
        f"The directory {path} holds neither {' nor '.join(_RUN_CHECKPOINTS)}. Give {remedy}."
    )


def read_weights_file(path: str | Path) -> dict[str, Any]:
    """Read a file, URL or ``afa://`` name into a dict with the state dict under "model"."""
    if not path:
        raise UserError("There are no weights. Set MODEL.WEIGHTS to a trained checkpoint.")
    if str(path).partition("?")[0].endswith(".pkl"):
        raise UserError(
            f"{path} is a pickle, and loading one can run code. Give a .pth checkpoint from "
            "train_net.py or `afa-d2 convert`."
        )
    path = resolve_weights_path(path)
    try:
        local = Path(PathManager.get_local_path(str(path))).expanduser()
        verify_checksums(local)
        content = torch.load(local, map_location="cpu", weights_only=True)
    except UserError:
        raise
    except FileNotFoundError as error:
        raise UserError(f"There is no checkpoint {path}. Check the path.") from error
    except pickle.UnpicklingError as error:
        raise _build_format_error(path) from error
    except Exception as error:  # a damaged archive fails in many ways
        raise UserError(
            f"The checkpoint {path} is damaged or unreadable: {error}. Copy or download it again."
        ) from error
    if isinstance(content, dict) and content and all(map(torch.is_tensor, content.values())):
        return {"model": content}
    if not isinstance(content, dict) or not isinstance(content.get("model"), dict):
        raise _build_format_error(path)
    return content


def verify_checksums(path: Path) -> None:
    """Verify the CRCs of a zip archive, which torch.load ignores. The legacy format has none."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            if part := archive.testzip():
                raise zipfile.BadZipFile(f"the checksum of its part {part} is wrong")


def _build_format_error(path: str | Path) -> UserError:
    return UserError(
        f"{path} is not an afa_d2 checkpoint. If it is one of the AFA authors' files, run "
        f"`afa-d2 convert {path} OUT.pth --config-file CONFIG` and use OUT.pth."
    )


def is_plain_data(value: Any) -> bool:
    """Return whether ``torch.load(weights_only=True)`` can deserialize ``value``."""
    if type(value) in (dict, OrderedDict):
        return all(map(is_plain_data, [*value, *value.values()]))
    if type(value) in (list, tuple):
        return all(map(is_plain_data, value))
    return value is None or torch.is_tensor(value) or type(value) in (bool, bytes, float, int, str)
