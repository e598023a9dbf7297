"""The boundary benchmark's steps, compared with reference implementations and results."""

import json
import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from skimage import morphology

from afa_d2.evaluation.boundary import matching
from afa_d2.evaluation.boundary.precision_recall import (
    PrecisionRecall,
    compute_ois_point,
    count_matches,
)
from afa_d2.inference.edge_nms import suppress_non_maxima
from afa_d2.inference.thinning import thin_edges, thin_prefixes

from ..helpers import run_cli

SEEDS = st.integers(0, 10**6)


@given(SEEDS, st.floats(0.1, 0.9))
def test_thinning_equals_scikit_image_at_every_threshold(seed, density):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).random((20, 31)), seed % 3)
    pixel_indices = np.flatnonzero(np.pad(np.ones_like(noise), 1))[np.argsort(noise, axis=None)]
    lengths = (np.array([0, 0.5, 0.8, 1]) * density * noise.size).astype(int)
    for length, is_kept in zip(lengths, thin_prefixes(pixel_indices, lengths, 22, 33), strict=True):
        mask = np.zeros((22, 33), bool)
        mask.flat[pixel_indices[:length]] = True
        expected = morphology.thin(mask)
        assert sorted(pixel_indices[is_kept]) == np.flatnonzero(expected).tolist()
        np.testing.assert_array_equal(thin_edges(mask[1:-1, 1:-1]), expected[1:-1, 1:-1])


@settings(max_examples=60)
@given(SEEDS, st.floats(0.5, 4.5), st.floats(0.02, 0.4), st.floats(0.02, 0.4))
def test_incremental_matching_equals_linear_sum_assignment(
    seed, radius, true_density, predicted_density
):
    rng = np.random.default_rng(seed)
    size = 16
    margin = 5
    ground_truth = np.pad(rng.random((size, size)) < true_density, margin)
    pixel_indices = rng.permutation(np.flatnonzero(np.pad(np.ones((size, size)), margin)))
    # Pixels are added and removed between thresholds, as they are by thinning.
    is_predicted = np.logical_xor.accumulate(
        rng.random((5, len(pixel_indices))) < predicted_density / 2
    )
    kernel = matching._match_incrementally
    with mock.patch.object(matching, "_match_incrementally", side_effect=kernel) as kernel_spy:
        matches = matching.match_boundaries(pixel_indices, is_predicted, ground_truth[None], radius)

    distance = cdist(
        np.column_stack(np.divmod(pixel_indices, ground_truth.shape[1])), np.argwhere(ground_truth)
    )
    weight = (math.ceil(1e4 * radius) - np.rint(100 * distance)) * (distance <= radius)
    for index, is_selected in enumerate(is_predicted):
        assignment = linear_sum_assignment(weight[is_selected], maximize=True)
        optimal_weights = weight[is_selected][assignment]
        expected_count = np.count_nonzero(optimal_weights)
        assert matches.ground_truth[index] == matches.predicted[index] == expected_count
    final_state = kernel_spy.call_args.kwargs["state"]
    mates = final_state[matching._MATE, len(pixel_indices) :]
    is_matched = mates >= 0
    assert weight[mates[is_matched], np.flatnonzero(is_matched)].sum() == optimal_weights.sum()


def test_counts_pool_recall_over_annotators_and_accept_any_for_precision():
    ground_truth = np.zeros((2, 30, 40), bool)
    ground_truth[0, 5, 5:15] = True
    ground_truth[1, 6, 5:15] = True
    ground_truth[1, 20, 5:25] = True
    probabilities = np.zeros((30, 40))
    probabilities[5, 5:15] = 0.8
    probabilities[12, 5:10] = 0.3
    counts = count_matches(probabilities, ground_truth, tolerance=0.03)  # 1.5 pixels
    assert counts[[29, 30, 79, 80]].tolist() == [
        [20, 40, 10, 15],
        [20, 40, 10, 10],
        [20, 40, 10, 10],
        [0, 40, 0, 0],
    ]


def test_empty_map_has_zero_ods_ois_and_ap():
    counts = count_matches(np.zeros((9, 9)), np.eye(9, dtype=bool)[None], 0.1)
    curve = PrecisionRecall.from_counts(counts)
    assert curve.find_best_point().f == 0
    assert curve.compute_average_precision() == 0
    assert compute_ois_point(counts[None]).f == 0


@pytest.mark.parametrize("rotation_count", [0, 1])
def test_nms_keeps_the_ridge_and_attenuates_the_border(rotation_count):
    ridge = np.tile(0.8 * np.exp(-((np.arange(31) - 15) ** 2) / 8), (20, 1))
    # A ridge of constant height has no mixed derivative, which the orientation depends on.
    ridge *= np.linspace(0.999, 1, 20)[:, None]
    actual = np.rot90(suppress_non_maxima(np.rot90(ridge, rotation_count), 2), -rotation_count)
    assert actual[:7, 15].tolist() == [0, 41, 82, 122, 163, 204, 204]
    assert not np.delete(actual, 15, 1).any()


@pytest.mark.slow
def test_gpb_metrics_equal_the_official_results(shared_directory, monkeypatch, tmp_path):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(shared_directory / "data"))
    official = shared_directory / "data/BSDS500-gPb"
    options = ["--predictions", official / "maps", "--no-nms"]
    run_cli("score", "--dataset", "afa_bsds500_test", *options, "--json", tmp_path / "a.json")
    metrics = json.loads((tmp_path / "a.json").read_text())
    actual = [metrics[name] for name in ("ODS", "OIS", "AP")]
    assert actual == pytest.approx([0.726253, 0.759505, 0.726626], abs=5e-4)
    for name in ("eval_bdry_img.txt", "eval_bdry_thr.txt"):
        actual_table = np.loadtxt(tmp_path / "a_files" / name)
        expected_table = np.loadtxt(official / name)
        np.testing.assert_allclose(actual_table[:, [0, -1]], expected_table[:, [0, -1]], atol=2e-3)
    assert (tmp_path / "a_files/pr_curve.png").exists()
