"""The sample type of every dataset format, and of the registered datasets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .catalog import Record
from .readers.rasterization import Annotations
from .readers.rasters import Box


@dataclass(frozen=True)
class Sample:
    """An image with its labels.

    Attributes:
        label_path: a mask or an annotation file. Empty for an unlabeled image.
        key: identifies the image within its split. Its hash decides the automatic split.
        sort_key: orders the samples of a split. Equal ones stay in the format's order.
        annotations: if set, the labels are drawn from these.
        annotation_indices: those of the image's annotations in ``label_path``.
        extra_paths: other files that the labels are read from.
        instance_class: if set, the mask holds the ids of objects of this class.
        read_image_bytes: returns the image file's content, if it is embedded in ``image_path``.
        page: of a TIFF stack, counted from 0.
        window: the part of a large raster that the sample covers.
        is_prediction: the labels were written by ``afa-d2 predict``, and are unedited.
        source_index: of its source in the manifest.
    """

    image_path: str
    label_path: str
    key: str
    sort_key: str = ""
    annotations: Annotations | None = None
    annotation_indices: Sequence[int] = ()
    extra_paths: Sequence[str] = ()
    instance_class: str = ""
    read_image_bytes: Callable[[], bytes] | None = None
    page: int | None = None
    window: Box | None = None
    is_prediction: bool = False
    source_index: int = 0

    @property
    def part_suffix(self) -> str:
        """Distinguishes the samples of one file, as ``#<page>`` or ``#<top>,<left>``."""
        page_suffix = "" if self.page is None else f"#{self.page}"
        return page_suffix + (f"#{self.window[0]},{self.window[2]}" if self.window else "")

    def build_record(self) -> Record:
        """Return Detectron2's dataset dict, with the optional keys of `readers`."""
        is_part = self.part_suffix or self.read_image_bytes
        optional_fields = {
            "sem_seg_file_name": self.label_path,
            "whole_file_name": self.image_path if is_part else None,
            "sem_seg_shapes": self.annotations,
            "extra_file_names": self.extra_paths,
            "instance_class": self.instance_class,
            "read_image_bytes": self.read_image_bytes,
            "box": self.window,
        }
        record: Record = {key: value for key, value in optional_fields.items() if value}
        if self.page is not None:
            record["page"] = self.page
        return {"file_name": self.image_path + self.part_suffix, **record}
