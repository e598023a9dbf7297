"""The time budget, on a simulated clock."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from detectron2.engine import HookBase
from hypothesis import given
from hypothesis import strategies as st

import afa_d2
from afa_d2 import UserError, get_config
from afa_d2.autoconfig.time_budget import TimeBudget, get_provisional_overrides
from afa_d2.checkpoint.format import read_checkpoint
from afa_d2.config.nodes import copy_config
from afa_d2.engine.hooks import TimeBudgetHook, time_budget
from afa_d2.engine.plan import make_plan
from afa_d2.engine.state import TrainingState
from afa_d2.engine.train_step import TrainStep
from afa_d2.solver.lr_scheduler import compute_learning_rate

from ..helpers import TINY, build_tiny_config, run_cli

# TINY without the keys that set the schedule, and with no evaluation but the last.
UNSCHEDULED_OPTS = [
    *(x for pair in zip(TINY[::2], TINY[1::2], strict=True) if "ITER" not in pair[0] for x in pair),
    *("TEST.EVAL_PERIOD", 0, "TEST.SPOT_WINDOWS", 0),
]


@dataclass
class Clock:
    seconds: float = 0.0
    iteration_seconds: float = 2.0


def simulate_run(minutes, get_slowdown, iteration_seconds, image_seconds, image_count, startup):
    """Drive the hook without a model. Return the state and (time, progress, lr) per iteration."""
    clock = Clock(startup)
    cfg = build_tiny_config()
    state = TrainingState(
        **dict.fromkeys(("model", "label_space", "directory", "run_id", "dataset_report")),
        cfg=copy_config(cfg, get_provisional_overrides(cfg, ())),
        max_iter=10,
        train_step=SimpleNamespace(iteration=0),
        rationale=[],
        dataset_digests={},
        evaluators={},
        resumed_path="",
    )
    state.save_settings = lambda: None

    def update_schedule(overrides):
        state.cfg = copy_config(state.cfg, overrides)
        state.max_iter = state.cfg.SOLVER.MAX_ITER

    def evaluate(seconds):
        clock.seconds += seconds
        state.total_evaluation_seconds += seconds
        return seconds

    history = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TimeBudget, "get_elapsed_seconds", lambda _: clock.seconds)
        patch.setattr(time_budget, "measure_image_seconds", lambda *_: image_seconds)
        hook = TimeBudgetHook(state, TimeBudget(minutes, 0), (), [1] * image_count, update_schedule)
        while not state.is_complete:
            slowdown = get_slowdown(clock.seconds / (60 * minutes))
            lr = compute_learning_rate(state.cfg, state.iteration)
            history.append((clock.seconds, state.progress, lr))
            hook.before_step()
            clock.seconds += slowdown * iteration_seconds
            state.train_step.iteration += 1
            hook.after_step()
            if state.is_subset_evaluation_due:
                crop_seconds = slowdown * iteration_seconds / 2 / cfg.SOLVER.IMS_PER_BATCH
                seconds = evaluate(state.cfg.TEST.SPOT_WINDOWS * crop_seconds)
                state.evaluation_seconds.subset_evaluation = seconds
            if state.is_validation_due:
                scored_count = state.cfg.TEST.MOST_IMAGES or image_count
                state.evaluation_seconds.validation = evaluate(
                    slowdown * scored_count * image_seconds
                )
    return state, history, clock.seconds


@pytest.mark.slow
@given(
    minutes=st.floats(4, 15),
    slowdown=st.sampled_from([2 / 3, 3 / 4, 1, 4 / 3, 3 / 2]),
    change_fraction=st.floats(0.1, 0.9),
    iteration_seconds=st.floats(0.5, 1.5),
    image_seconds=st.floats(0.001, 8),
    image_count=st.integers(1, 5000),
    startup_seconds=st.floats(0, 30),
)
def test_run_ends_within_5_percent_of_budget_when_speed_changes(
    minutes,
    slowdown,
    change_fraction,
    iteration_seconds,
    image_seconds,
    image_count,
    startup_seconds,
):
    state, history, elapsed_seconds = simulate_run(
        minutes,
        lambda fraction: slowdown if fraction > change_fraction else 1,
        iteration_seconds,
        image_seconds,
        image_count,
        startup_seconds,
    )
    assert elapsed_seconds == pytest.approx(60 * minutes, rel=0.05)
    # The final config reproduces every learning rate that was used.
    expected = [lr for _, _, lr in history]
    assert [compute_learning_rate(state.cfg, i) for i in range(state.max_iter)] == expected


@pytest.mark.parametrize("slowdown", [0.5, 2.0])
def test_schedule_follows_elapsed_time_rather_than_iterations(slowdown):
    state, history, _ = simulate_run(
        10, lambda fraction: slowdown if fraction > 0.5 else 1, 1.0, 0.01, 10, 0
    )
    end_seconds = history[-1][0]
    assert max(abs(progress - seconds / end_seconds) for seconds, progress, _ in history) < 0.06
    assert state.progress == 1


def test_training_gets_a_quarter_of_the_budget_after_a_slow_startup():
    state, _, elapsed_seconds = simulate_run(4, lambda _: 1, 1.0, 0.01, 10, startup=300)
    assert elapsed_seconds == pytest.approx(300 + 60, abs=8)
    assert "at least 25%" in " ".join(state.rationale)


@pytest.fixture
def clock(monkeypatch):
    """A clock that only training iterations advance. They take twice as long from the 10th on."""
    clock = Clock()

    def step_and_advance_clock(train_step, *args, step=TrainStep.step):
        clock.seconds += clock.iteration_seconds * (2 if train_step.iteration >= 10 else 1)
        return step(train_step, *args)

    def read_clock():
        return clock.seconds + 1000

    fake_time = SimpleNamespace(time=read_clock, perf_counter=read_clock)
    for module in ("cli", "engine.plan", "engine.hooks.evaluation", "autoconfig.time_budget"):
        monkeypatch.setattr(f"afa_d2.{module}.time", fake_time)
    monkeypatch.setattr(TrainStep, "step", step_and_advance_clock)
    return clock


def read_final_weights(run_directory):
    return read_checkpoint(run_directory / "model_final.pth").weights


@pytest.mark.slow
def test_stored_config_repeats_the_schedule(shapes_dataset, tmp_path, clock):
    arguments = [shapes_dataset, "--config-file", "folder/demo.yaml", *UNSCHEDULED_OPTS]
    run_cli("train", *arguments, "--minutes", 1, "--output", tmp_path / "timed")
    assert clock.seconds == pytest.approx(56, abs=2)
    cfg = get_config(tmp_path / "timed/config.yaml")
    first_estimate, *_, last_estimate = cfg.SOLVER.MAX_ITER_ESTIMATES
    assert first_estimate == [3, 28] and last_estimate[1] == cfg.SOLVER.MAX_ITER == 19
    assert (cfg.INPUT.ROTATION, cfg.SOLVER.OPTIMIZER) == (10, "AdamW")  # the config file's
    assert "the first estimate is 28" in (tmp_path / "timed/plan.txt").read_text()

    clock.iteration_seconds = 50
    run_cli(
        "train", "--config-file", tmp_path / "timed/config.yaml", "--output", tmp_path / "again"
    )
    torch.testing.assert_close(
        read_final_weights(tmp_path / "again"),
        read_final_weights(tmp_path / "timed"),
        rtol=0,
        atol=0,
    )


@pytest.mark.slow
@pytest.mark.parametrize("stop_iteration, resumes_with_config_file", [(2, False), (7, True)])
def test_resumed_run_uses_the_rest_of_its_budget(
    shapes_dataset, tmp_path, clock, stop_iteration, resumes_with_config_file
):
    class StopHook(HookBase):
        def after_step(self):
            self.trainer.state.is_stopping = self.trainer.iter + 1 == stop_iteration

    opts = ["DATASETS.FOLDER", shapes_dataset, "OUTPUT_DIR", tmp_path / "run", *UNSCHEDULED_OPTS]
    trainer = afa_d2.Trainer(make_plan("folder/demo.yaml", opts, minutes=1))
    trainer.register_hooks([StopHook()])
    with pytest.raises(SystemExit):
        trainer.train()
    clock.seconds += 3600  # the time between the two commands does not count
    config_path = tmp_path / "run/config.yaml"
    if resumes_with_config_file:
        run_cli("train", "--config-file", config_path, "--resume")
    else:
        run_cli("train", shapes_dataset, "--output", tmp_path / "run", "--resume")
    assert clock.seconds - 3600 == pytest.approx(56, abs=2)
    run_cli("train", "--config-file", config_path, "--output", tmp_path / "again")
    torch.testing.assert_close(
        read_final_weights(tmp_path / "again"), read_final_weights(tmp_path / "run"), rtol=0, atol=0
    )


@pytest.mark.slow
def test_explicit_max_iter_extends_a_finished_run(shapes_dataset, tmp_path, clock):
    arguments = [shapes_dataset, "--config-file", "folder/demo.yaml", "--output", tmp_path]
    run_cli("train", *arguments, "--minutes", 0.3, *UNSCHEDULED_OPTS)
    run_cli("train", *arguments, "--minutes", 0.3, "--resume", "SOLVER.MAX_ITER", 12)
    assert read_checkpoint(tmp_path / "model_final.pth").content["updates"] == 12


@pytest.mark.parametrize("minutes", [0, -1, float("nan"), float("inf")])
def test_invalid_time_budget_raises(shapes_dataset, tmp_path, minutes):
    with pytest.raises(UserError, match="positive number"):
        afa_d2.train(shapes_dataset, tmp_path, minutes=minutes)
