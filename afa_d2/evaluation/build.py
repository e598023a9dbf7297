"""Selection of the evaluator for a dataset."""

from pathlib import Path

from ..data import load_records
from ..data.catalog import get_evaluator_type, get_metadata
from .bdd100k import BDD100KEvaluator
from .boundary import BoundaryEvaluator
from .cityscapes import CityscapesEvaluator
from .evaluator import Evaluator
from .segfix import SegFix
from .segmentation import SegmentationEvaluator
from .submissions import BDD100KSubmission, Submission
from .volumes import VolumeEvaluator

# The dataset's evaluator_type → (class for a labelled split, class for an unlabelled split).
_EVALUATORS: dict[str, tuple[type[Evaluator], type[Evaluator]]] = {
    "sem_seg": (SegmentationEvaluator, Submission),
    "afa_cityscapes": (CityscapesEvaluator, Submission),
    "afa_bdd100k": (BDD100KEvaluator, BDD100KSubmission),
    "afa_volumes": (VolumeEvaluator, VolumeEvaluator),
    "afa_boundary": (BoundaryEvaluator, BoundaryEvaluator),
}


def build_evaluator(
    name: str, output_dir: Path | None = None, segfix: bool = False, nms: bool = True
) -> Evaluator:
    """Build the evaluator of a dataset, or its submission writer if it has no labels.

    Args:
        name: the name of a registered dataset.
        output_dir: the directory for the metrics and plots, or None to write no files.
        segfix: whether to refine predictions with the SegFix offsets of Cityscapes.
        nms: whether to apply non-maximum suppression to boundary maps. Pass False for maps that
            are already thin.
    """
    records = load_records(name)
    evaluator_type = get_evaluator_type(name)
    labelled_class, unlabelled_class = _EVALUATORS.get(evaluator_type, _EVALUATORS["sem_seg"])
    if labelled_class is BoundaryEvaluator:
        return BoundaryEvaluator(name, output_dir, nms=nms)
    split = get_metadata(name).get("split", "")
    refine = SegFix(split, records) if segfix else None
    has_labels = "sem_seg_file_name" in records[0]
    evaluator_class = labelled_class if has_labels else unlabelled_class
    return evaluator_class(name, output_dir, refine)
