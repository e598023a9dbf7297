"""``cityscapesscripts`` as the correctness and speed reference for the Cityscapes evaluator."""

import copy
from unittest import mock

import numpy as np


def evaluate_with_cityscapesscripts(records, prediction_directory):
    """Return the result dictionary of the official pixel-level evaluation.

    Args:
        records: dataset records with ``image_id`` and ``sem_seg_file_name``.
        prediction_directory: contains a label-id mask ``<image_id>.png`` for each record.
    """
    from cityscapesscripts.evaluation import evalPixelLevelSemanticLabeling as official

    args = copy.copy(official.args)
    args.quiet = True
    args.JSONOutput = False
    args.exportFile = str(prediction_directory / "official.json")
    predictions = [str(prediction_directory / f"{record['image_id']}.png") for record in records]
    ground_truth = [record["sem_seg_file_name"] for record in records]
    with mock.patch.object(np, "in1d", np.isin, create=True):  # absent in NumPy 2.5
        return official.evaluateImgLists(predictions, ground_truth, args)
