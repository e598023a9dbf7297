#!/usr/bin/env python
"""Train or evaluate a model: ``python train_net.py --config-file C [--num-gpus 8] [KEY VALUE]``.

Copy this file to start a project of your own. docs/extending.md has examples for each part of it.
"""

from argparse import Namespace

from detectron2.config import CfgNode

import afa_d2
from afa_d2.cli import parse_train_arguments
from afa_d2.engine.launcher import launch
from afa_d2.engine.plan import plan_of


def add_keys(cfg: CfgNode) -> None:
    """Declare your own config keys here, such as ``cfg.SOLVER.EMA_DECAY = 0.999``."""


def register_datasets() -> None:
    """Register your own datasets here, in Detectron2's ``DatasetCatalog``. Every rank does."""


class Trainer(afa_d2.Trainer):
    """Override the ``build_*`` methods here: hooks, writers, optimizer, loader, evaluator."""


def main(args: Namespace) -> None:
    register_datasets()
    plan = plan_of(args, add_keys)  # plan.cfg is the config
    if args.eval_only:
        Trainer.evaluate(plan.cfg, args.resume, args.overwrite)
        return
    trainer = Trainer(plan, args.overwrite)
    trainer.resume_or_load(args.resume)
    trainer.train()


if __name__ == "__main__":
    launch(main, parse_train_arguments())
