"""Everything that this project changes outside its own modules and Detectron2's registries."""

import os
import sys
from functools import cache

import detectron2.utils.comm
from detectron2.utils.file_io import PathManager
from iopath.common.file_io import g_pathmgr

from ..checkpoint.model_zoo import AFAHandler
from ..data.catalog import attach_detectron2_catalogs
from ..utils.distributed import comm
from ..utils.logger import suppress_library_warnings
from .detectron2_patches import patch_checkpointer, patch_default_predictor, patch_default_trainer


@cache
def initialize_detectron2() -> None:
    """Make the datasets, the ``afa://`` names and the configs usable from Detectron2."""
    PathManager.register_handler(AFAHandler())
    attach_detectron2_catalogs()
    comm.backend = detectron2.utils.comm
    patch_default_trainer()
    patch_default_predictor()
    patch_checkpointer()
    # iopath 0.1.9's telemetry stub is broken, and logs a traceback at each manager's first file.
    for manager in (PathManager, g_pathmgr):
        manager.set_logging(False)
    suppress_library_warnings()
    # Page faults can take as long as the convolutions. PyTorch reads this at its first tensor.
    if sys.platform == "linux":
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
