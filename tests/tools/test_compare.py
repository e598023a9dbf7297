import json
import statistics

import pytest

from ..helpers import ROOT, TINY, run_cli


def test_compare_trains_each_config_and_seed_once_and_writes_table(shapes_dataset, tmp_path):
    invalid_config = tmp_path / "broken.yaml"
    invalid_config.write_text(
        f"_BASE_: {ROOT}/configs/folder/demo.yaml\nMODEL:\n  NECK:\n    NODE: None_\n"
    )
    output_directory = tmp_path / "runs"
    options = [
        "--output",
        output_directory,
        *TINY[: TINY.index("SEED")],
        "DATASETS.FOLDER",
        shapes_dataset,
        "SOLVER.MAX_ITER",
        25,
    ]
    command = ["compare", "folder/demo.yaml", "table7/linear.yaml", "--seeds", 2, 1, *options]
    with pytest.raises(SystemExit, match=r"broken/seed_1: MODEL\.NECK\.NODE"):
        run_cli(*command[:3], invalid_config, "--seeds", 2, 1, 1, *options)
    table = (output_directory / "table.md").read_text()
    score_paths = sorted(output_directory.glob("*/seed_*/inference/afa_folder_val/scores.json"))
    first, second, linear = (json.loads(path.read_text())["mIoU"] for path in score_paths)
    mean, deviation = statistics.mean([first, second]), statistics.stdev([first, second])
    demo_row, linear_row = table.splitlines()[2:]
    assert first != second
    assert f"{mean:.1f} ± {deviation:.1f} ({first:.1f}, {second:.1f})" in demo_row
    assert "linear" in linear_row and f" {linear:.1f} " in linear_row

    modification_times = [path.stat().st_mtime_ns for path in score_paths]
    run_cli(*command)
    assert [path.stat().st_mtime_ns for path in score_paths] == modification_times
    assert (output_directory / "table.md").read_text() == table
    with pytest.raises(SystemExit, match="other settings"):
        run_cli(*command, "SOLVER.BASE_LR", 0.5)
