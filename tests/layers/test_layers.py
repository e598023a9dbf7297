import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from afa_d2.layers import (
    BatchNorm,
    BinaryFusion,
    ChannelAttention,
    ConvNormAct,
    LearnedUpsample,
    MultipleFeatureFusion,
    ResidualBlock,
    fusion_variants,
    render_weight,
)
from afa_d2.layers.resizing import upsample_fading
from afa_d2.modeling.acceleration import accelerate, saving_memory
from benchmarks.baseline import build_bilinear_upsampling


def make_channels_last_input(*shape, dtype=torch.float32):
    torch.manual_seed(0)
    return torch.randn(*shape, dtype=dtype).contiguous(memory_format=torch.channels_last)


def compute_output_and_gradients(function, *inputs):
    output = function()
    grad_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output, *torch.autograd.grad(output, inputs, grad_output.to(output.dtype))


@given(st.integers(1, 3), st.integers(1, 40), st.integers(2, 9), st.booleans())
def test_batch_norm_equals_torch(batch_size, channels, size, is_channels_last):
    x = make_channels_last_input(batch_size, channels, size, size + 1, dtype=torch.float64) * 3 + 2
    x = (x if is_channels_last else x.contiguous()).requires_grad_()
    norm = BatchNorm(channels).double()
    reference = nn.BatchNorm2d(channels).double()
    torch.testing.assert_close(
        compute_output_and_gradients(lambda: accelerate(norm)(x), x, norm.weight, norm.bias),
        compute_output_and_gradients(lambda: reference(x), x, reference.weight, reference.bias),
    )
    torch.testing.assert_close(norm.state_dict(), reference.state_dict())


def test_batch_norm_is_accurate_on_a_large_channels_last_map():
    x = make_channels_last_input(2, 16, 512, 512) + 30
    expected = F.batch_norm(x.double(), None, None, training=True)
    assert (accelerate(BatchNorm(16))(x) - expected).abs().max() < 5e-5


def test_batch_norm_uses_running_statistics_for_a_single_value():
    norm = BatchNorm(4)
    x = make_channels_last_input(1, 4, 1, 1)
    norm.running_mean.fill_(1)
    assert torch.equal(norm.train()(x), norm.eval()(x))


def test_channel_attention_without_norm_is_the_same_in_training_and_inference():
    attention = ChannelAttention(32)
    x = make_channels_last_input(2, 32, 5, 7)
    assert torch.equal(attention.train()(x), attention.eval()(x))


@pytest.mark.parametrize("fast", [False, True])
def test_binary_fusion_is_equation_3(fast):
    fusion = BinaryFusion(16).double()
    shallow, deep = (
        x.requires_grad_() for x in make_channels_last_input(4, 16, 5, 6).double().chunk(2)
    )

    def compute_reference():
        spatial = fusion.spatial(shallow)
        channel = fusion.channel(deep)
        return spatial * (1 - channel) * shallow + (1 - spatial) * channel * deep

    inputs = shallow, deep, *fusion.parameters()
    torch.testing.assert_close(
        compute_output_and_gradients(lambda: accelerate(fusion, fast)(shallow, deep), *inputs),
        compute_output_and_gradients(compute_reference, *inputs),
    )


def test_multiple_feature_fusion_matches_authors_formula():
    fusion = MultipleFeatureFusion(16)
    maps = make_channels_last_input(6, 16, 5, 6).chunk(3)
    gates = [(fusion.spatial(x), fusion.channel(x)) for x in maps]
    expected = 0
    for index, (x, (spatial, channel)) in enumerate(zip(maps, gates, strict=True)):
        term = spatial * channel * x
        for later_spatial, later_channel in gates[index + 1 :]:
            term = term * (1 - later_spatial) * (1 - later_channel)
        expected = expected + term
    torch.testing.assert_close(fusion(maps), expected)


@given(st.lists(st.floats(0, 20), min_size=1, max_size=6))
def test_render_weights_sum_to_total_opacity(densities):
    density = torch.tensor(densities, dtype=torch.float64)
    weights = render_weight(density, density.cumsum(0) - density)
    assert (weights >= 0).all()
    torch.testing.assert_close(weights.sum(), 1 - torch.exp(-density.sum()))


@pytest.mark.parametrize("factor", [2, 4, 16])
@pytest.mark.parametrize("size", [(1, 1), (3, 5)])
def test_upsample_fading_is_the_fixed_transposed_convolution(factor, size):
    x = make_channels_last_input(2, 3, *size)
    torch.testing.assert_close(upsample_fading(x, factor), build_bilinear_upsampling(3, factor)(x))


def test_learned_upsample_in_bfloat16_equals_the_transposed_convolution():
    layer = LearnedUpsample(16)
    layer.weight.data = torch.randn(16, 1, 4, 4).bfloat16().float()
    x = make_channels_last_input(2, 16, 5, 7).bfloat16().float().requires_grad_()
    expected = compute_output_and_gradients(lambda: layer(x), x, layer.weight)
    actual = compute_output_and_gradients(
        lambda: accelerate(layer)(x.bfloat16()).float(), x, layer.weight
    )
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert (actual_tensor - expected_tensor).norm() < 0.01 * expected_tensor.norm()


@pytest.mark.parametrize("slope", [0.0, 0.01])
def test_recomputed_norm_outputs_are_not_saved_and_preserve_gradients(slope):
    first = ConvNormAct(4, 8, 3, slope)
    second = ConvNormAct(8, 8, 3, slope)
    x = make_channels_last_input(2, 4, 6, 6).requires_grad_()
    copies = copy.deepcopy([first, second])
    expected = compute_output_and_gradients(
        lambda: copies[1](copies[0](x)), x, copies[1].conv.weight
    )
    with saving_memory():
        hidden = accelerate(first)(x)
        output = accelerate(second)(hidden)
    hidden.data.zero_()
    torch.testing.assert_close(
        compute_output_and_gradients(lambda: output, x, second.conv.weight), expected
    )


@pytest.mark.parametrize("channels", [2, 4, 12])
def test_narrow_strided_block_has_correct_gradient_in_channels_last(channels):
    torch.manual_seed(0)
    block = ResidualBlock(channels, 8, stride=2)
    x = torch.randn(8, channels, 32, 32)
    reference = copy.deepcopy(block).double()
    block.to(memory_format=torch.channels_last)
    reference(x.double()).square().mean().backward()
    block(x.contiguous(memory_format=torch.channels_last)).square().mean().backward()
    for actual, expected in zip(block.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad.float(), rtol=1e-3, atol=1e-5)


def test_gated_fusion_initially_equals_linear_fusion():
    gated = fusion_variants.GatedFusion(8)
    linear = fusion_variants.LinearFusion(8)
    linear.merge = gated.merge
    shallow, deep = torch.randn(2, 2, 8, 5, 6)
    torch.testing.assert_close(gated(shallow, deep), linear(shallow, deep))
    (gated(shallow, deep) * deep).sum().backward()
    assert gated.spatial.layers[-1].weight.grad.any()
