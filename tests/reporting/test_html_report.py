"""A run's HTML report, its subset evaluations and its progress bar."""

import io
import json
import re
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

import afa_d2
from afa_d2.checkpoint.format import read_checkpoint
from afa_d2.engine.hooks import EvalHook, ProgressHook

from ..helpers import TINY, make_block_map, save_image

CLASS_NAME = '<img src="x" onerror=alert(1)> & {{ 7*7 }}'


class ParsedPage(HTMLParser):
    """The start tags and the non-empty text nodes of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags = []
        self.text_nodes = []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if data.strip():
            self.text_nodes.append(data.strip())


@pytest.fixture(scope="module")
def binary_root(tmp_path_factory):
    """A directory with two-class ``data``, in which one mask is inverted, and a ``run`` on it."""
    root = tmp_path_factory.mktemp("binary")
    rng = np.random.default_rng(0)
    for index in range(15):
        labels = make_block_map(rng, [0, 0, 1], (64, 64), 32).astype(np.uint8)
        labels[:32, :32] = index % 2
        labels[32:, 32:] = 1 - index % 2
        split_directory = root / "data" / ("val" if index < 3 else "train")
        image = 50 + 150 * labels[..., None] + rng.integers(20, size=(64, 64, 3), dtype=np.uint8)
        save_image(split_directory / f"images/{index}.png", image)
        save_image(split_directory / f"masks/{index}.png", 1 - labels if index == 7 else labels)
    (root / "data/classes.txt").write_text(f"background\n{CLASS_NAME}")
    afa_d2.train(root / "data", root / "run", opts=[*TINY, "SOLVER.MAX_ITER", 80])
    return root


def test_binary_report_shows_foreground_iou_first_and_escapes_class_names(binary_root):
    run_directory = binary_root / "run"
    page = ParsedPage(run_directory / "report.html")
    metrics = json.loads((run_directory / "inference/afa_folder_val/scores.json").read_text())
    iou = metrics[f"IoU-{CLASS_NAME}"]
    recall = metrics[f"ACC-{CLASS_NAME}"]
    assert iou > 70
    metric_index = page.text_nodes.index(f"IoU-{CLASS_NAME}")
    assert page.text_nodes[metric_index + 1] == f"{iou:.1f}"

    dice = 200 * iou / (100 + iou)
    precision = 1 / (1 / iou - 1 / recall + 0.01)
    expected_cells = [f"{value:.1f}" for value in (iou, dice, precision, recall)]
    row_index = page.text_nodes.index(CLASS_NAME)
    assert page.text_nodes[row_index + 1 : row_index + 6] == [*expected_cells, "background"]
    assert read_checkpoint(run_directory / "model_best.pth").content["score"] == iou

    assert "script" not in dict(page.tags)
    urls = [
        attributes[key]
        for _, attributes in page.tags
        for key in ("src", "href")
        if key in attributes
    ]
    assert len(urls) == 3
    assert all(url.startswith("data:image/") for url in urls)
    assert set((run_directory / "plan.txt").read_text().splitlines()) <= set(page.text_nodes)


def test_report_lists_the_inverted_mask_as_first_label_error(binary_root):
    page = ParsedPage(binary_root / "run/report.html")
    candidates = [text for text in page.text_nodes if "(margin " in text]
    assert "/7.png" in candidates[0]
    file_names = {candidate.split()[0] for candidate in candidates}
    assert len(file_names) == len(candidates) > 1


def test_subset_is_evaluated_eight_times_per_run(binary_root):
    rows = map(json.loads, (binary_root / "run/metrics.json").read_text().splitlines())
    metric_by_iteration = {
        row["iteration"] + 1: row["spot_check"] for row in rows if "spot_check" in row
    }
    assert list(metric_by_iteration) == list(range(10, 81, 10))
    assert metric_by_iteration[80] > 70


def test_edited_report_is_not_overwritten(binary_root, tmp_path):
    run_directory = shutil.copytree(binary_root / "run", tmp_path / "run")
    (run_directory / "report.html").write_text("edited")
    afa_d2.train(binary_root / "data", run_directory, opts=["SOLVER.MAX_ITER", 81], resume=True)
    assert (run_directory / "report.html").read_text() == "edited"
    page = ParsedPage(run_directory / "report_2.html")
    assert any(text.startswith("81 of 81") for text in page.text_nodes)


@pytest.mark.slow
def test_eta_includes_the_remaining_validations(shapes_dataset, tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def simulate_slow_validation(hook, validate=EvalHook.after_step):
        validate(hook)
        hook.state.evaluation_seconds.validation = 36000.0

    def record_eta(hook, update_progress=ProgressHook.after_step):
        update_progress(hook)
        hook._bar.refresh()
        eta_hours.append(hook.trainer.storage.latest()["eta_seconds"][0] // 3600)

    eta_hours = []
    terminal = Terminal()
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr(EvalHook, "after_step", simulate_slow_validation)
    monkeypatch.setattr(ProgressHook, "after_step", record_eta)
    afa_d2.train(
        shapes_dataset, tmp_path, opts=[*TINY, "SOLVER.MAX_ITER", 5, "TEST.EVAL_PERIOD", 2]
    )
    assert eta_hours[1:] == [30, 20, 20, 0]
    assert re.search(r"4/5 iterations, 20:\d\d:\d\d left, loss .*mIoU", terminal.getvalue())
