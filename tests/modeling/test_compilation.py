"""``MODEL.COMPILE``, and the optimized depthwise convolution gradients."""

from functools import partial

import pytest
import torch
from torch import nn

from afa_d2.modeling import accelerate
from afa_d2.modeling.acceleration import compilation

from ..helpers import build_tiny_model, make_random_batch, run_cli


@pytest.fixture
def compiled_graphs(monkeypatch):
    """The graphs that Dynamo has captured and run. Only Inductor's code generation is skipped."""
    graphs = []
    compile_function = torch.compile

    def run_eagerly(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(compilation, "_can_compile", lambda device: True)
    monkeypatch.setattr(torch, "compile", partial(compile_function, backend=run_eagerly))
    yield graphs
    torch.compiler.reset()


@pytest.mark.slow
@torch.no_grad()
def test_prediction_compiles_only_after_a_minute(compiled_graphs):
    model = build_tiny_model()
    batch = make_random_batch(1, 64, 64)
    model.compiler = compilation.Compiler()
    expected = model(batch)
    assert not compiled_graphs
    model.compiler.predicting_since -= 61
    torch.testing.assert_close(model(batch), expected, rtol=1e-3, atol=1e-3)
    assert len(compiled_graphs) >= 3  # backbone, neck and head


@pytest.mark.slow
def test_compiled_training_matches_eager_and_reports_label_errors(
    compiled_graphs, build_train_arguments, tmp_path
):
    opts = ["SOLVER.MAX_ITER", 4, "MODEL.SCALE_FUSION.TRAIN_SCALES", [1.0]]
    opts += ["SOLVER.OPTIMIZER", "SGD", "MODEL.ACCELERATE", False]
    run_cli("train", *build_train_arguments(tmp_path / "eager", *opts))
    assert not compiled_graphs
    run_cli("train", *build_train_arguments(tmp_path / "compiled", *opts, "MODEL.COMPILE", True))
    assert len(compiled_graphs) >= 3
    eager, compiled = (torch.load(tmp_path / x / "model_final.pth") for x in ("eager", "compiled"))
    torch.testing.assert_close(compiled["model"], eager["model"], rtol=1e-3, atol=1e-4)
    assert "train/images/00" in (tmp_path / "compiled/report.html").read_text()


def test_training_falls_back_to_eager_without_compiler(monkeypatch, caplog):
    def raise_missing_compiler(function):
        raise RuntimeError("No working C++ compiler actual")

    monkeypatch.setattr(torch, "compile", raise_missing_compiler)
    monkeypatch.setattr(compilation, "_can_compile", compilation._can_compile.__wrapped__)
    actual = build_tiny_model("MODEL.COMPILE", True)
    expected = build_tiny_model()
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
    assert "cannot compile" in caplog.text


@pytest.mark.parametrize("kernel_size, stride", [(3, 2), (5, 1), (5, 2), (7, 3)])
@pytest.mark.parametrize("size", [(12, 16), (9, 7), (1, 2)])
def test_depthwise_gradients_match_pytorch(kernel_size, stride, size):
    torch.manual_seed(0)
    conv = nn.Conv2d(8, 8, kernel_size, stride, kernel_size // 2, groups=8, bias=False)
    x = torch.randn(3, *size, 8).permute(0, 3, 1, 2).bfloat16().requires_grad_()
    output = accelerate(conv)(x)
    reference_output = conv(x.float())
    assert "Depthwise" in output.grad_fn.name()
    grad_output = torch.randn_like(reference_output)
    gradients = torch.autograd.grad(output, [x, conv.weight], grad_output)
    reference_gradients = torch.autograd.grad(reference_output, [x, conv.weight], grad_output)
    pairs = zip((output, *gradients), (reference_output, *reference_gradients), strict=True)
    for actual, expected in pairs:
        assert (actual - expected).norm() < 0.01 * expected.norm()
