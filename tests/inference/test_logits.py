"""Labels and confidence from low-resolution logits match those of the upsampled logits."""

import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from detectron2.data.transforms import ResizeShortestEdge
from hypothesis import given
from hypothesis import strategies as st

from afa_d2 import UserError
from afa_d2.data.label_space import build_unnamed_label_space
from afa_d2.data.resize import compute_working_size
from afa_d2.inference.logits import CONFIDENCE_SCALE, Logits

logit_sizes = st.tuples(st.integers(1, 12), st.integers(1, 12))
image_sizes = st.tuples(st.integers(1, 90), st.integers(1, 90))


class DeviceLogits(Logits):
    """Takes the code path for GPU tensors on the CPU."""

    is_on_cpu = False


def convert_to_channels_last(values):
    return values.movedim(0, 2).contiguous().movedim(2, 0)


LOGITS_FACTORIES = {
    "array": lambda values, size: Logits.from_values(values.numpy(), size),
    "channels last": lambda values, size: Logits.from_values(
        convert_to_channels_last(values), size
    ),
    "device": DeviceLogits.from_values,
}


def generate_logits(class_count, size):
    return 3 * torch.randn(class_count, *size, generator=torch.Generator().manual_seed(0))


def assert_is_argmax(labels, logits):
    selected = logits.gather(0, torch.from_numpy(labels.astype(int))[None])[0]
    torch.testing.assert_close(selected, logits.amax(0), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", LOGITS_FACTORIES)
@given(st.sampled_from([1, 2, 11, 300]), logit_sizes, image_sizes)
def test_outputs_match_pytorch_bilinear_upsampling(kind, class_count, logit_size, image_size):
    values = generate_logits(class_count, logit_size)
    expected = F.interpolate(values[None], image_size, mode="bilinear")[0]
    logits = LOGITS_FACTORIES[kind](values, image_size)
    np.testing.assert_allclose(logits.upsample(), expected, atol=1e-4)
    assert_is_argmax(logits.compute_labels(build_unnamed_label_space(class_count)), expected)
    for is_softmax, probabilities in ((True, expected.softmax(0)), (False, expected.sigmoid())):
        confidence = logits.compute_confidence(is_softmax) / CONFIDENCE_SCALE
        np.testing.assert_allclose(confidence, probabilities.amax(0), atol=1e-4)


@given(logit_sizes, st.data())
def test_padding_and_windows_are_cropped(logit_size, data):
    values = generate_logits(5, logit_size)
    height, width = (data.draw(st.integers(1, 4 * length)) for length in logit_size)
    top, left = (data.draw(st.integers(0, length - 1)) for length in (height, width))
    padded = F.interpolate(values[None], scale_factor=4, mode="bilinear")[0]
    expected = padded[:, top:height, left:width]
    valid_fractions = np.divide((height, width), padded.shape[1:])
    logits = Logits.from_values(values.numpy(), (height, width), valid_fractions)[top:, left:]
    np.testing.assert_allclose(logits.upsample(), expected, atol=1e-4)
    assert_is_argmax(logits.compute_labels(build_unnamed_label_space(5)), expected)


def test_ties_select_the_first_class():
    logits = Logits.from_values(np.zeros((4, 3, 3), np.float32), (9, 9))
    assert not logits.compute_labels(build_unnamed_label_space(4)).any()


def test_labels_do_not_allocate_full_resolution_logits():
    logits = Logits.from_values(generate_logits(19, (96, 128)).numpy(), (1500, 2000))
    tracemalloc.start()
    logits.compute_labels(build_unnamed_label_space(19))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 4 * 1500 * 2000  # the float32 map of one class


@pytest.mark.parametrize("kind", LOGITS_FACTORIES)
def test_non_finite_logits_raise_user_error(kind):
    values = generate_logits(3, (4, 4))
    values[1, 2, 2] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        LOGITS_FACTORIES[kind](values, (8, 8)).compute_labels(build_unnamed_label_space(3))


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(64, 1024), st.integers(1024, 3000))
def test_working_size_matches_detectron2(height, width, min_size, max_size):
    expected = ResizeShortestEdge.get_output_shape(height, width, min_size, max_size)
    assert tuple(compute_working_size((height, width), min_size, max_size)) == expected
