import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from afa_d2.losses import binary_cross_entropy, region_mutual_information, softmax_loss
from afa_d2.losses.eager_backward import call_with_eager_backward
from afa_d2.modeling.targets import FusedLogits, Targets
from benchmarks import baseline

from ..helpers import make_softmax_inputs


@pytest.mark.parametrize("name", ["bce", "rmi"])
@given(st.integers(1, 3), st.integers(1, 5), st.integers(12, 40), st.integers(12, 40))
def test_loss_and_gradient_match_baseline(name, batch_size, num_classes, height, width):
    torch.manual_seed(0)
    logits = torch.randn(batch_size, num_classes, height, width, requires_grad=True)
    labels = torch.randint(num_classes, (batch_size, height, width))
    labels[:, :3, 2:9] = 255
    valid = (labels != 255)[:, None]
    valid_labels = labels[:, None] * valid
    if name == "bce":
        actual = binary_cross_entropy(logits, valid_labels, valid.float()) / (valid.sum() + 1)
    else:
        actual = region_mutual_information(logits, valid_labels, valid.float()) / batch_size
    expected = getattr(baseline, name)(logits, labels)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    (actual_gradient,) = torch.autograd.grad(actual, logits)
    (expected_gradient,) = torch.autograd.grad(expected, logits)
    assert (actual_gradient - expected_gradient).norm() <= 1e-3 * expected_gradient.norm() + 1e-7
    assert not actual_gradient[:, :, :3, 2:9].any()


def test_eager_backward_scales_gradient_by_grad_output():
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    constant = torch.tensor([3.0, 4.0])
    loss = call_with_eager_backward(lambda a, b: (a**2 * b).sum(), x, constant)
    (10 * loss).backward()
    assert x.grad.tolist() == [60.0, 160.0]


def compute_reference_softmax_losses(logits, labels, valid):
    pixel_losses = F.cross_entropy(logits, labels[:, 0], reduction="none")[valid[:, 0] > 0]
    target_probabilities = torch.exp(-pixel_losses.detach())
    min_count = labels.numel() // 16
    threshold = max(0.7, target_probabilities.sort().values[min_count - 1])
    probabilities = logits.softmax(1) * valid
    one_hot = torch.zeros_like(logits).scatter(1, labels, valid)
    intersection = (probabilities * one_hot).sum((0, 2, 3))
    total_area = (probabilities + one_hot).sum((0, 2, 3))
    dice = (1 - (2 * intersection + 1) / (total_area + 1)).mean()
    return {
        "ce": pixel_losses.mean(),
        "ohem": pixel_losses[target_probabilities <= threshold].mean(),
        "dice": dice,
    }


@pytest.mark.parametrize("name", ["ce", "ohem", "dice"])
@given(st.integers(1, 3), st.integers(2, 6), st.integers(8, 20), st.sampled_from([0, 3, 8]))
def test_softmax_losses_match_reference(name, batch_size, num_classes, size, margin):
    logits, labels, valid = make_softmax_inputs(batch_size, num_classes, size, size + 3, margin)
    logits = logits.double().requires_grad_()
    valid = valid.double()
    actual = softmax_loss(logits, labels, valid, **{"ce": 0, name: 1.6})
    expected = 1.6 * compute_reference_softmax_losses(logits, labels, valid)[name]
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits)
    )


def test_ohem_keeps_all_valid_pixels_below_minimum_count():
    logits, labels, valid = make_softmax_inputs(1, 3, 16, 16, margin=8)
    valid.flatten()[10:] = 0
    ohem = softmax_loss(logits, labels, valid, ce=0, ohem=1)
    ce = softmax_loss(logits, labels, valid, ce=1, ohem=0)
    assert ohem == ce > 0


def test_saturated_misclassified_pixel_has_nonzero_gradient():
    logits = torch.tensor([-200.0, 200.0]).view(1, 2, 1, 1).requires_grad_()
    loss = softmax_loss(logits, torch.zeros(1, 1, 1, 1).long(), torch.ones(1, 1, 1, 1))
    loss.backward()
    assert loss.isfinite()
    assert logits.grad.flatten().tolist() == [-1, 1]


def test_class_weights_match_pytorch_cross_entropy():
    logits, labels, valid = make_softmax_inputs(2, 3, 8, 8, 1)
    weights = torch.tensor([1.0, 5.0, 0.5])
    masked_labels = labels.masked_fill(valid == 0, -100)[:, 0]
    actual = softmax_loss(logits, labels, valid, class_weights=weights)
    torch.testing.assert_close(actual, F.cross_entropy(logits, masked_labels, weights))


@pytest.mark.parametrize("correction, expected", [(0, 0.5), (0.5, 0.25), (1, 0.1)])
def test_weight_correction_cancels_class_weight_bias(correction, expected):
    """All pixels share their logits; 10% belong to a class of weight 9. `expected` is optimal."""
    labels = (torch.arange(100) < 10).view(1, 10, 10)
    targets = Targets(labels.byte(), 255, class_weights=[1.0, 9.0], weight_correction=correction)
    logits = torch.tensor([1 - expected, expected]).log().view(1, 2, 1, 1).requires_grad_()
    loss = targets.compute_softmax_loss(FusedLogits([logits]))
    (gradient,) = torch.autograd.grad(loss, logits)
    assert gradient.abs().max() < 1e-6
