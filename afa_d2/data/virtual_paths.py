"""Records for Detectron2's readers, with paths that are converted when they are opened.

Those readers expect every mask to be an 8-bit PNG of class indices, but datasets store label ids,
colours, polygons or volumes. They all open files through ``PathManager``, so a path handler serves
them the output of this package's readers.
"""

import io
from functools import cache
from typing import IO, Any

import numpy as np
from iopath.common.file_io import PathHandler
from PIL import Image

from ..utils.errors import UserError
from ..utils.file_io import OutputDirectory, compute_digest
from .catalog import Record
from .disk_cache import get_cache_directory
from .readers.labels import read_labels
from .readers.samples import read_record_rgb

PREFIX = "afa-data://"


class VirtualPath(str):
    """A path that carries its record from `load_records`, also into a worker process."""

    record: Record
    kind: str

    def __new__(cls, record: Record) -> "VirtualPath":
        _register_path_handler()  # a spawned worker gets here by unpickling
        path = super().__new__(cls, f"{PREFIX}{cls.kind}/{record['file_name'].lstrip('/')}.png")
        path.record = record
        return path

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.record,)

    def __deepcopy__(self, memo: dict[int, Any]) -> "VirtualPath":
        return self  # `DatasetMapper` copies each record, and this is immutable

    def read_pixels(self) -> np.ndarray:
        """Return (H, W) or (H, W, 3) uint8."""
        raise NotImplementedError

    def encode_png(self) -> bytes:
        buffer = io.BytesIO()
        Image.fromarray(self.read_pixels()).save(buffer, "PNG", compress_level=0)
        return buffer.getvalue()


class LabelPath(VirtualPath):
    """A greyscale mask of class indices, with 255 for ignored pixels."""

    kind = "labels"

    def read_pixels(self) -> np.ndarray:
        class_count = len(self.record["label_space"])
        if class_count > 255:
            raise UserError(
                f"{self.record['sem_seg_file_name']} is from a dataset of {class_count} classes, "
                "but Detectron2's DatasetMapper and Visualizer reduce labels to 8 bits, which hold "
                "255. Use afa_d2.data.build_train_loader, afa_d2.data.read_labels and "
                "afa_d2.evaluation.build_evaluator."
            )
        return read_labels(self.record)


class ImagePath(VirtualPath):
    """An RGB image of a volume's slice, a raster's window, or bands that are not 8-bit.

    It equals its record's "file_name". Evaluators look ground truth up by that key, and
    the loaders and evaluators of Detectron2 and of this package must be interchangeable.
    """

    kind = "images"

    def __eq__(self, other: object) -> bool:
        return bool(other == self.record["file_name"])

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.record["file_name"])

    def read_pixels(self) -> np.ndarray:
        band_count = len(self.record.get("ranges", ()))
        if band_count not in (0, 1, 3):
            raise UserError(
                f"{self.record['file_name']} has {band_count} bands, but Detectron2's readers take "
                "1 or 3. Use afa_d2.data.build_train_loader and afa_d2.data.build_test_loader."
            )
        return read_record_rgb(self.record)


class UnlabelledRecord(dict[str, Any]):
    """Explains the `KeyError` of a reader that requires ground truth."""

    def __missing__(self, key: str) -> Any:
        if key != "sem_seg_file_name":
            raise KeyError(key)
        raise KeyError(
            f"{self['file_name']} has no sem_seg_file_name, because its split has no labels. "
            "Evaluate on the val split, or write a submission with "
            "afa_d2.evaluation.build_evaluator."
        )


def convert_record(record: Record) -> Record:
    """Convert a record of `load_records` to one for ``DatasetCatalog``."""
    converted = {key: value for key, value in record.items() if key not in ("label_space", "name")}
    if "whole_file_name" in record or record.get("ranges"):
        converted["file_name"] = ImagePath(record)
    if "sem_seg_file_name" not in record:
        return UnlabelledRecord(converted)
    converted["sem_seg_file_name"] = LabelPath(record)
    return converted


def restore_record(record: Record) -> Record:
    """Undo `convert_record`, for a user's dataset that is derived from converted records."""
    restored = dict(record)
    if isinstance(image_path := record.get("file_name"), ImagePath):
        restored["file_name"] = image_path.record["file_name"]
    if isinstance(label_path := record.get("sem_seg_file_name"), LabelPath):
        restored["sem_seg_file_name"] = label_path.record["sem_seg_file_name"]
        restored["label_space"] = label_path.record["label_space"]
    return restored


class VirtualPathHandler(PathHandler):
    def _get_supported_prefixes(self) -> list[str]:
        return [PREFIX]

    def _open(self, path: str, mode: str = "r", buffering: int = -1, **kwargs: Any) -> IO[bytes]:
        if mode != "rb":
            raise UserError(f"{path} is a read-only PNG. Open it with mode 'rb', not {mode!r}.")
        return io.BytesIO(_require_virtual_path(path).encode_png())

    def _get_local_path(self, path: str, force: bool = False, **kwargs: Any) -> str:
        content = _require_virtual_path(path).encode_png()
        directory = get_cache_directory() / "converted"
        cache_directory = OutputDirectory(directory, "cache", overwrite=True)
        file_name = f"{compute_digest([content])}.png"
        if not cache_directory.get_sources(file_name):
            cache_directory.write(file_name, content)
        return str(directory / file_name)

    def _exists(self, path: str, **kwargs: Any) -> bool:
        return isinstance(path, VirtualPath)

    _isfile = _exists


def _require_virtual_path(path: str) -> VirtualPath:
    if not isinstance(path, VirtualPath):
        raise UserError(
            f"{path} was converted to a plain string, and has lost the record that it is read "
            "from. Pass the record's value unchanged, or store PathManager.get_local_path(value)."
        )
    return path


@cache
def _register_path_handler() -> None:
    from detectron2.utils.file_io import PathManager  # exported models run without Detectron2

    PathManager.set_logging(False)  # iopath 0.1.9's telemetry stub logs a traceback
    PathManager.register_handler(VirtualPathHandler())
