"""``afa://`` names: the authors' published checkpoints, fetched, converted and cached."""

import logging
import os
import shutil
import tempfile
from http.client import HTTPException
from pathlib import Path
from typing import IO, Any
from urllib.request import urlopen

import torch
from detectron2.utils.file_io import PathHandler, PathManager
from iopath.common.file_io import file_lock
from tqdm import tqdm

from ..config.defaults import IMAGENET_WEIGHTS
from ..config.io import load_config
from ..data.disk_cache import get_cache_directory
from ..modeling.backbones.timm_backbone import IMAGENET_MARKER_KEY
from ..utils.errors import UserError
from ..utils.file_io import OutputDirectory
from .convert import convert_checkpoint

logger = logging.getLogger(__name__)

PREFIX = "afa://"
_REPOSITORY = "RoyYang0714/AFA/resolve/main"
# The authors' file for each packaged config.
PUBLISHED = {
    "cityscapes/afa_dla102x": "cityscapes/afa_dla_up_ocr_ssr_dla102x.ckpt",
    "cityscapes/afa_dla102x_trainval": "cityscapes/afa_dla_up_ocr_ssr_dla102x_cv_3.ckpt",
    "bdd100k/afa_dla169": "bdd100k/afa_dla_up_ocr_ssr_dla169.ckpt",
    "bsds500/afa_dla34": "bsds/afa_dla_up_dla34.ckpt",
    "bsds500/afa_dla34_pascal": "bsds_pascal/afa_dla_up_dla34_pascal.ckpt",
    "nyud/afa_dla34": "nyud/afa_dla_up_dla34.ckpt",
    "nyud/afa_dla34_hha": "nyud_hha/afa_dla_up_dla34_hha.ckpt",
}


def fetch_checkpoint(name: str) -> Path:
    """Return the converted checkpoint for the config ``name``, downloading it on first use."""
    if PREFIX + name == IMAGENET_WEIGHTS:
        return _write_imagenet_marker()
    if name not in PUBLISHED:
        known = ", ".join(PREFIX + other for other in PUBLISHED)
        raise UserError(f"There are no weights {PREFIX}{name}. The published ones are {known}.")
    target = get_cache_directory() / "v1" / f"{name}.pth"  # any format stays readable
    if target.exists():
        return target
    with file_lock(str(target)), tempfile.TemporaryDirectory(dir=target.parent) as directory:
        if not target.exists():  # another rank may have held the lock
            endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
            url = f"{endpoint}/{_REPOSITORY}/{PUBLISHED[name]}"
            download = Path(directory, Path(PUBLISHED[name]).name)
            try:
                _download(url, download)
                convert_checkpoint(download, target, load_config(f"{name}.yaml"))
            except (HTTPException, OSError, UserError) as error:
                raise UserError(
                    f"Could not get {PREFIX}{name} from {url}: {error}\nTry again, set HF_ENDPOINT "
                    f"to a mirror, or download the file elsewhere, run `afa-d2 convert FILE "
                    f"model.pth --config-file {name}.yaml`, and use model.pth as the weights."
                ) from error
    return target


def _write_imagenet_marker() -> Path:
    """Write a state dict whose marker key makes a trunk load its own pretrained weights."""
    outputs = OutputDirectory(get_cache_directory(), "cache", overwrite=True)
    if not outputs.get_sources("imagenet.pth"):
        keys = (f"{prefix}.{IMAGENET_MARKER_KEY}" for prefix in ("backbone", "backbone.bottom_up"))
        with outputs.stage_file("imagenet.pth") as path:
            torch.save({"model": dict.fromkeys(keys, torch.ones(()))}, path)
    return outputs.directory / "imagenet.pth"


def _download(url: str, path: Path) -> None:
    logger.info("Downloading %s", url)
    with urlopen(url, timeout=60) as response, path.open("wb") as file:
        size = int(response.headers.get("Content-Length", 0))
        with tqdm.wrapattr(response, "read", size or None, desc=path.name, disable=None) as source:
            shutil.copyfileobj(source, file)


class AFAHandler(PathHandler):
    def _get_supported_prefixes(self) -> list[str]:
        return [PREFIX]

    def _get_local_path(self, path: str, **kwargs: Any) -> str:
        return str(fetch_checkpoint(path.removeprefix(PREFIX)))

    def _open(self, path: str, mode: str = "r", **kwargs: Any) -> IO[Any]:
        return PathManager.open(self._get_local_path(path), mode, **kwargs)
