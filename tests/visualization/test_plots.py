"""The training curves of the report."""

import numpy as np
import pytest

from afa_d2.visualization import plots


@pytest.fixture
def plot_panels(monkeypatch):
    """A function that plots loss terms, and returns the axes by title."""
    monkeypatch.setattr(plots, "_encode_png", lambda figure: figure)

    def plot_losses(losses):
        figure = plots.plot_training_curves("mIoU", {"validation": {10: 50.0}}, losses)
        return {axes.get_title(): axes for axes in figure.axes}

    return plot_losses


def test_each_loss_term_is_smoothed_in_a_separate_panel(plot_panels):
    iterations = np.arange(1, 201) * 20
    trend = np.linspace(2, 1, len(iterations))
    noisy_values = trend + np.random.default_rng(0).normal(0, 0.5, len(iterations))
    losses = {
        "loss_rmi": dict(zip(iterations, noisy_values, strict=True)),
        "loss_aux": dict(zip(iterations, trend / 100, strict=True)),
    }
    panels = plot_panels(losses)
    assert list(panels) == ["mIoU", "loss_rmi", "loss_aux"]
    raw_line, smoothed_line = panels["loss_rmi"].lines
    np.testing.assert_array_equal(raw_line.get_ydata(), noisy_values)
    np.testing.assert_array_equal(smoothed_line.get_xdata(), iterations)
    assert np.abs(smoothed_line.get_ydata() - trend).mean() < 0.15


@pytest.mark.parametrize("values", [[], [1.0], [np.nan], [1.0] * 20 + [np.nan, np.inf, 1.0]])
def test_smoothing_accepts_short_series_and_does_not_spread_nan(plot_panels, values):
    panels = plot_panels({"loss_rmi": dict(enumerate(values))})
    _, smoothed_line = panels["loss_rmi"].lines
    np.testing.assert_allclose(smoothed_line.get_ydata(), values)
