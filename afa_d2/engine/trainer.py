"""The trainer: Detectron2's loop and hooks, with exact resuming and a protected directory."""

import logging
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import count, islice
from pathlib import Path
from typing import Any

import detectron2
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import HookBase, TrainerBase
from detectron2.modeling import build_model
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventStorage, EventWriter
from torch import nn

from ..autoconfig.time_budget import TimeBudget, get_provisional_overrides
from ..checkpoint.format import Checkpoint
from ..checkpoint.loading import (
    check_classes,
    initialize_weights,
    load_model,
    load_weights_strict,
    read_trained_checkpoint,
)
from ..checkpoint.serialization import is_plain_data
from ..config.nodes import copy_config, list_dataset_names
from ..data import build_train_loader, get_label_space
from ..data.build import Batch
from ..data.formats.registration import save_manifest
from ..data.validation import build_dataset_report, check_datasets
from ..distillation.loader import DistillationLoader
from ..evaluation import build_evaluator
from ..evaluation.evaluator import Metrics
from ..inference.predictor import Predictor
from ..modeling import MultiScaleSegmentor
from ..solver.build import build_optimizer
from ..solver.lr_scheduler import advance_scheduler, build_lr_scheduler
from ..utils.constants import FINAL_CHECKPOINT
from ..utils.dataset_names import get_display_name
from ..utils.distributed import run_on_main_process
from ..utils.errors import UserError
from ..utils.file_io import compute_digest
from ..utils.logger import configure_logging
from . import hooks
from .config_resolution import (
    Purpose,
    get_shared_label_space,
    read_initial_checkpoint,
    resolve_config,
    validate_run_config,
)
from .detectron2_setup import initialize_detectron2
from .plan import Plan
from .resuming import (
    check_resumable,
    has_same_schedule,
    resolve_resumed_config,
    warn_if_data_changed,
)
from .run_directory import RunDirectory
from .state import TrainingState
from .train_step import TrainStep
from .validation import OutputPolicy, load_ensemble_member, validate

logger = logging.getLogger(__name__)


class Trainer(TrainerBase):
    """One run, in ``cfg.OUTPUT_DIR``. It is used and extended as `DefaultTrainer` is::

        trainer = Trainer(cfg)
        trainer.resume_or_load(resume=True)
        trainer.train()

    Attributes:
        cfg: resolved and frozen. Resuming and a time budget replace it.
        model: never wrapped, also on several ranks.
        optimizer, scheduler: from the ``build_*`` methods.
        state: what the built-in hooks read, from `resume_or_load` on.
    """

    state: TrainingState

    def __init__(self, cfg: CfgNode | Plan, overwrite: bool = False) -> None:
        """
        Args:
            cfg: is copied.
            overwrite: lets the run replace another one in its directory.
        """
        super().__init__()
        initialize_detectron2()
        self.plan = cfg if isinstance(cfg, Plan) else Plan(cfg)
        self.overwrite = overwrite
        # The stored config states the architecture itself.
        self._settings = copy_config(self.plan.cfg, {"MODEL.ARCHITECTURE_FROM_WEIGHTS": False})
        validate_run_config(self._settings)
        weights = read_initial_checkpoint(self._settings)
        cfg = resolve_config(self._settings, Purpose.NEW_RUN, weights)
        self.label_space = get_shared_label_space(cfg, list_dataset_names(cfg))
        if cfg.SEED < 0:
            seed_all_rng()
            cfg.SEED = int(comm.shared_random_seed())
        cfg.freeze()
        self.cfg = cfg
        self.max_iter = cfg.SOLVER.MAX_ITER

        torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
        seed_all_rng(cfg.SEED)
        self.model = self.build_model(cfg)
        self.optimizer = self.build_optimizer(cfg, self.model)
        self.scheduler = self.build_lr_scheduler(cfg, self.optimizer)
        self._resources: ExitStack | None = None  # the directory's lock and the log file
        self._best_checkpoint: Checkpoint | None = None
        self._time_budget_hook: hooks.TimeBudgetHook | None = None
        self._hook_states: dict[str, Any] = {}
        self._is_finished = False

    @classmethod
    def build_model(cls, cfg: CfgNode) -> nn.Module:
        return build_model(cfg)

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        return build_optimizer(cfg, model)

    @classmethod
    def build_lr_scheduler(cls, cfg: CfgNode, optimizer: torch.optim.Optimizer) -> Any:
        """It is stepped once per iteration, and rebuilt whenever `cfg` is replaced."""
        return build_lr_scheduler(cfg, optimizer)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Iterable[Batch]:
        """Resuming is exact with any infinite loader that has `TrainLoader.iterate_from`."""
        return DistillationLoader(cfg) if cfg.DISTILL.TEACHER else build_train_loader(cfg)

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> Any:
        """Return an `Evaluator`, or a Detectron2 `DatasetEvaluator`."""
        return build_evaluator(dataset_name, segfix=cfg.TEST.SEGFIX)

    def build_writers(self) -> list[EventWriter]:
        """Called on rank 0."""
        return hooks.build_default_writers(self.cfg.OUTPUT_DIR)

    def build_hooks(self) -> list[HookBase]:
        """Called as training begins. A hook's ``state_dict`` is saved in the checkpoints."""
        state = self.state
        return [
            hooks.ProgressHook(state),
            hooks.PreciseBN(state),
            hooks.CheckpointHook(state, self.state_dict),
            hooks.SubsetEvalHook(state),
            hooks.EvalHook(state, self.build_evaluators, self._best_checkpoint),
            hooks.PeriodicWriter(state, self.build_writers() if comm.is_main_process() else []),
            hooks.ReportHook(state),
        ]

    @classmethod
    def build_evaluators(cls, cfg: CfgNode) -> dict[str, Any]:
        """Return `build_evaluator`'s result for each dataset of ``DATASETS.TEST``, by name."""
        evaluators = {name: cls.build_evaluator(cfg, name) for name in cfg.DATASETS.TEST}
        for name, evaluator in evaluators.items():
            if getattr(evaluator, "task", cfg.MODEL.TASK) != cfg.MODEL.TASK:
                raise UserError(
                    f"{name} needs a model with MODEL.TASK {evaluator.task}, got {cfg.MODEL.TASK}."
                )
        return evaluators

    @classmethod
    def test(cls, cfg: CfgNode, model: nn.Module) -> dict[str, Metrics]:
        """Return each dataset's metrics, on rank 0. Nothing is saved.

        Args:
            cfg: names the datasets in ``DATASETS.TEST``.
            model: the trainer's, or a copy of it.
        """
        initialize_detectron2()
        validate_run_config(cfg)
        if isinstance(model, MultiScaleSegmentor):
            model.mark_trained()  # an averaged copy has never run a training step
        # Without a checkpoint, only a dataset directory can supply the band ranges.
        cfg = resolve_config(cfg, Purpose.NEW_RUN if cfg.DATASETS.FOLDER else Purpose.EVALUATION)
        predictor = Predictor(cfg, model, get_label_space(list_dataset_names(cfg)[-1]))
        return validate(predictor, cls.build_evaluators(cfg))

    @classmethod
    def evaluate(
        cls, cfg: CfgNode, resume: bool = False, overwrite: bool = False
    ) -> dict[str, Metrics]:
        """``--eval-only``: score ``MODEL.WEIGHTS``, save the results, and return them on rank 0.

        Args:
            cfg: names the datasets in ``DATASETS.TEST``.
            resume: score the latest checkpoint in ``OUTPUT_DIR`` instead, if there is one.
            overwrite: replace the results of other weights or settings.
        """
        initialize_detectron2()
        validate_run_config(cfg)
        with configure_logging(Path(cfg.OUTPUT_DIR, "log.txt")):
            latest = RunDirectory(cfg.OUTPUT_DIR).read_latest_checkpoint() if resume else None
            checkpoint = latest or read_trained_checkpoint(cfg.MODEL.WEIGHTS)
            if latest:
                cfg = resolve_resumed_config(cfg, latest)
            else:
                cfg = resolve_config(cfg, Purpose.EVALUATION, checkpoint, explicit_keys=())
            label_space = get_shared_label_space(cfg, cfg.DATASETS.TEST)
            check_classes(checkpoint, label_space)
            logger.info("Evaluating %s.", checkpoint.path)
            model = load_model(cfg, checkpoint, cls.build_model)
            evaluators = cls.build_evaluators(cfg)
            ensemble_member = load_ensemble_member(cfg) if cfg.TEST.PARTNER_WEIGHTS else None
            predictor = Predictor(cfg, model, label_space, ensemble_member)
            output_policy = OutputPolicy(Path(checkpoint.path).stem, overwrite)
            return validate(predictor, evaluators, output_policy)

    def resume_or_load(self, resume: bool = True) -> None:
        """Lock the directory, check the data, and load its checkpoint or else ``MODEL.WEIGHTS``."""
        directory = RunDirectory(self.cfg.OUTPUT_DIR, self.overwrite)
        with ExitStack() as resources:
            run_on_main_process(lambda: resources.enter_context(directory.lock()))
            # The index of files is read again, since the lock's last holder may have added to it.
            directory = RunDirectory(self.cfg.OUTPUT_DIR, self.overwrite)
            if not resume:  # before anything is appended to another run's log
                run_on_main_process(lambda: directory.check_new_run(resume=False))
            resources.enter_context(configure_logging(directory.directory / "log.txt"))
            logger.info("Detectron2 %s, PyTorch %s.", detectron2.__version__, torch.__version__)
            checkpoint = directory.read_latest_checkpoint() if resume else None
            if len(set(comm.all_gather(checkpoint and checkpoint.content["updates"]))) > 1:
                raise UserError(f"The machines see different checkpoints in {directory.directory}.")
            if checkpoint:
                self._adopt_config(checkpoint)
                self._best_checkpoint = run_on_main_process(
                    lambda: directory.register_resumed_files(checkpoint)
                )
            elif resume:
                run_on_main_process(lambda: directory.check_new_run(resume=True))
            # Everything that can reject the run precedes the first change to its directory.
            self._initialize_state(directory, checkpoint)
            self._prepare_directory(checkpoint)
            self._resources = resources.pop_all()

    def train(self) -> dict[str, Metrics]:  # type: ignore[override]
        """Run to ``SOLVER.MAX_ITER``, and return the last validation's metrics, if any ran.

        On SIGINT, SIGTERM or SIGUSR1 it saves, and raises `KeyboardInterrupt` or `SystemExit`.
        """
        if self._resources is None:
            self.resume_or_load(resume=False)
        assert self._resources is not None
        state = self.state
        state.max_iter = self.max_iter
        with self._resources as resources:
            self._resources = None
            if self._is_finished:
                logger.info("This run has finished. Raise SOLVER.MAX_ITER to train on.")
                return {}
            self.storage = resources.enter_context(EventStorage(max(self.start_iter - 1, 0)))
            resources.enter_context(state.stop_request)
            state.batches = self._iterate_micro_batches(resources)
            self.register_hooks([self._time_budget_hook, *self.build_hooks()])
            self._hooks.sort(key=lambda hook: isinstance(hook, hooks.LateHook))
            self._best_checkpoint = None  # frees its weights
            resources.callback(self.after_train)
            self.before_train()
            while not state.is_complete:
                self.before_step()
                self.run_step()
                self.after_step()
                self.iter += 1
        return state.results

    def before_train(self) -> None:
        logger.info(
            "Seed %d; %s; %d images per iteration, over %d processes in %d accumulation steps.",
            self.cfg.SEED,
            self.state.train_step.dtype,
            self.cfg.SOLVER.IMS_PER_BATCH,
            comm.get_world_size(),
            self.cfg.SOLVER.ACCUMULATION_STEPS,
        )
        for hook in self._hooks:
            hook.before_train()  # first, since it may create the object that the state goes into
            if hook_state := self._hook_states.pop(type(hook).__qualname__, None):
                hook.load_state_dict(hook_state)

    def run_step(self) -> None:
        state = self.state
        start = time.perf_counter()
        micro_batches = next(state.batches)
        data_seconds = time.perf_counter() - start
        losses, state.is_stopping = state.train_step.step(micro_batches, state.stop_request.is_set)
        lr = max(group["lr"] for group in self.optimizer.param_groups)
        self.scheduler.step()
        self.storage.put_scalar("lr", lr, smoothing_hint=False)
        self.storage.put_scalars(**losses, data_time=data_seconds, time=time.perf_counter() - start)

    def state_dict(self) -> dict[str, Any]:
        hook_states = super().state_dict().get("hooks", {})
        for name in [name for name, x in hook_states.items() if not is_plain_data(x)]:
            logger.warning("%s's state is not saved: it holds more than tensors and numbers.", name)
            del hook_states[name]
        return {**self.state.train_step.state_dict(), "hooks": hook_states}

    def _adopt_config(self, checkpoint: Checkpoint) -> None:
        check_classes(checkpoint, self.label_space)
        cfg = resolve_resumed_config(self._settings, checkpoint)
        check_resumable(cfg, checkpoint)
        if cfg.SEED < 0:
            cfg.SEED = checkpoint.config().SEED
        cfg.freeze()
        self.cfg = cfg

    def _initialize_state(self, directory: RunDirectory, checkpoint: Checkpoint | None) -> None:
        cfg = self.cfg
        scans = check_datasets(list_dataset_names(cfg))
        dataset_report = build_dataset_report(scans, cfg.DATASETS.TRAIN, cfg.DATASETS.TEST)
        dataset_report.log()
        dataset_digests = {
            get_display_name(name): (len(scan), compute_digest([scan.tobytes()]))
            for name, scan in scans.items()
        }
        evaluators = self.build_evaluators(cfg)
        self.data_loader = self.build_train_loader(cfg)
        if checkpoint:
            self._load_resumed_weights(checkpoint)
            warn_if_data_changed(checkpoint, dataset_digests)
        else:
            initialize_weights(self.model, cfg.MODEL.WEIGHTS, self.label_space)
        stored: Any = {"run": uuid.uuid4().hex, "plan": self.plan.rationale}
        stored = checkpoint.content if checkpoint else stored
        self.state = TrainingState(
            cfg=cfg,
            max_iter=self.max_iter,
            model=self.model,
            train_step=TrainStep(cfg, self.model, self.optimizer),
            label_space=self.label_space,
            directory=directory,
            run_id=stored.get("run"),
            rationale=list(stored.get("plan", ())),
            dataset_report=dataset_report,
            dataset_digests=dataset_digests,
            evaluators=evaluators,
            resumed_path=checkpoint.path if checkpoint else "",
        )
        if checkpoint:
            self.state.train_step.load_state_dict(stored)
            advance_scheduler(self.scheduler, self.state.iteration)
        self.iter = self.start_iter = self.state.iteration
        self._hook_states = dict(stored.get("hooks", {}))
        self._initialize_time_budget(checkpoint, scans)
        for line in self.state.rationale:
            logger.info("%s", line)

    def _load_resumed_weights(self, checkpoint: Checkpoint) -> None:
        load_weights_strict(self.model, checkpoint)
        if isinstance(self.model, MultiScaleSegmentor):
            self.model.set_preprocessing(self.cfg)
        else:
            for key in ("PIXEL_MEAN", "PIXEL_STD"):
                if (buffer := getattr(self.model, key.lower(), None)) is not None:
                    buffer.copy_(torch.tensor(self.cfg.MODEL[key]).view_as(buffer))
        iteration = checkpoint.content["updates"]
        logger.info("Resumed from %s, after %d iterations.", checkpoint.path, iteration)

    def _initialize_time_budget(
        self, checkpoint: Checkpoint | None, scans: Mapping[str, np.ndarray]
    ) -> None:
        """A resumed run continues its stored budget, unless it is given another schedule."""
        plan = self.plan
        minutes = None if checkpoint else plan.minutes
        stored = self._hook_states.get(hooks.TimeBudgetHook.__qualname__)
        if checkpoint and stored and "SOLVER.MAX_ITER" not in plan.explicit_keys:
            minutes = stored["minutes"] if has_same_schedule(self.cfg, checkpoint) else None
        if minutes is None:
            return
        if not checkpoint:
            self._update_schedule(get_provisional_overrides(self.cfg, plan.explicit_keys))
        test_scans = [scans[name] for name in self.cfg.DATASETS.TEST if name in scans]
        pixel_counts = [
            int(row[: len(self.label_space) + 1].sum()) for x in test_scans for row in x
        ]
        self._time_budget_hook = hooks.TimeBudgetHook(
            self.state,
            TimeBudget(minutes, plan.start_time or time.time()),
            plan.explicit_keys,
            pixel_counts,
            self._update_schedule,
        )

    def _update_schedule(self, overrides: Mapping[str, Any]) -> None:
        cfg = copy_config(self.cfg, overrides)
        cfg.freeze()
        self.cfg = self.state.cfg = cfg
        self.max_iter = self.state.max_iter = cfg.SOLVER.MAX_ITER
        for group in self.optimizer.param_groups:  # most schedulers start from the current value
            group["lr"] = group.get("initial_lr", group["lr"])
        self.scheduler = self.build_lr_scheduler(cfg, self.optimizer)
        advance_scheduler(self.scheduler, self.state.iteration)

    def _prepare_directory(self, checkpoint: Checkpoint | None) -> None:
        state = self.state
        directory = state.directory
        if state.is_complete and state.resumed_path.endswith(FINAL_CHECKPOINT):
            self._is_finished = run_on_main_process(lambda: directory.has_logged(state.iteration))
            return
        if self.overwrite and not checkpoint:
            run_on_main_process(directory.clear)
        run_on_main_process(state.save_settings)
        run_on_main_process(lambda: directory.save_text("data", state.dataset_report.format_text()))
        run_on_main_process(lambda: save_manifest(directory, list_dataset_names(self.cfg)[0]))

    def _iterate_micro_batches(self, resources: ExitStack) -> Iterator[list[Batch]]:
        """Yield each iteration's micro-batches, from `start_iter` on."""
        seek = getattr(self.data_loader, "iterate_from", None)
        batches = seek(self.start_iter) if seek else iter(self.data_loader)
        if hasattr(batches, "close"):
            resources.callback(batches.close)
        return (list(islice(batches, self.cfg.SOLVER.ACCUMULATION_STEPS)) for _ in count())
