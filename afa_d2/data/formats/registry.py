"""The dataset formats, in the order in which their proposals are preferred."""

from .base import DatasetFormat
from .coco import CocoFormat
from .cvat import CvatFormat
from .labelme import LabelmeFormat
from .masks import CityscapesFormat, InstanceMaskFormat, MaskFormat
from .object_masks import ObjectMaskFormat
from .supervisely import SuperviselyFormat
from .vector import VectorFormat
from .via import ViaFormat
from .yolo import YoloFormat

FORMATS: dict[str, DatasetFormat] = {
    format_class.name: format_class()
    for format_class in (
        CityscapesFormat,
        ObjectMaskFormat,
        MaskFormat,
        InstanceMaskFormat,
        YoloFormat,
        CocoFormat,
        LabelmeFormat,
        SuperviselyFormat,
        CvatFormat,
        ViaFormat,
        VectorFormat,
    )
}
