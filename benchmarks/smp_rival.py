"""A tuned segmentation_models.pytorch (smp) baseline under a time budget, on one core.

    pip install segmentation-models-pytorch
    python -m benchmarks.smp_rival DATA_ROOT WORK

U-Net and FPN on ResNet-18, channels last, in bfloat16 where the CPU supports it, with fused AdamW
and cross-entropy plus Dice. They use afa_d2's crops, class-uniform sampling and flip augmentation
at test time. The budget counts the CPU time of training iterations only: startup, tuning and
validation are excluded.

Each architecture's learning rate is tuned on CamVid's val split. Both then train on each dataset,
and the one with the higher val mIoU continues to the longer budgets. The learning rate is constant
until the last 30% of a budget, so a longer run continues from a shorter run's constant phase.
"""

import argparse
import copy
import json
import time

import torch
import torch.nn.functional as F
from torch import nn

import afa_d2
from afa_d2.data import build_train_loader, get_label_space
from afa_d2.modeling.precision import select_compute_dtype

from .real_data import add_data_arguments, prepare_real_datasets
from .timing import describe_hardware

ARCHITECTURES = ("Unet", "FPN")
LEARNING_RATES = (3e-4, 1e-3, 3e-3)
TUNING_MINUTES = 1.5
# The first budget of each dataset selects the architecture.
BUDGET_MINUTES = {"CamVid": (4, 16, 40), "Dubai": (8, 20), "Nuclei": (8, 20)}
_CONSTANT_LR_FRACTION = 0.7
_WARMUP_ITERATIONS = 10
_MIOU_TIE_MARGIN = 0.5


class SmpModel(nn.Module):
    """An smp model with Detectron2's interface, which `afa_d2.Predictor` accepts."""

    size_divisibility = 32

    def __init__(self, architecture, cfg):
        """
        Args:
            architecture: one of `ARCHITECTURES`.
            cfg: provides the class count and the pixel statistics.
        """
        import segmentation_models_pytorch as smp

        super().__init__()
        class_count = cfg.MODEL.SEM_SEG_HEAD.NUM_CLASSES
        self.net = smp.create_model(architecture, "tu-resnet18.a1_in1k", classes=class_count)
        self.dice = smp.losses.DiceLoss("multiclass", ignore_index=255)
        self.pixel_mean = torch.tensor(cfg.MODEL.PIXEL_MEAN).view(3, 1, 1)
        self.pixel_std = torch.tensor(cfg.MODEL.PIXEL_STD).view(3, 1, 1)
        self.device = torch.device("cpu")
        self.to(memory_format=torch.channels_last)

    @property
    def backbone(self):
        return self

    def forward(self, inputs):
        images = (torch.stack([x["image"] for x in inputs]) - self.pixel_mean) / self.pixel_std
        height, width = images.shape[2:]
        images = F.pad(images, (0, -width % 32, 0, -height % 32))
        use_autocast = select_compute_dtype("auto", self.device) == torch.bfloat16
        with torch.autocast("cpu", enabled=use_autocast):
            logits = self.net(images.contiguous(memory_format=torch.channels_last))
        logits = logits[..., :height, :width].float()
        if not self.training:
            return [{"sem_seg": x} for x in logits]
        labels = torch.stack([x["sem_seg"] for x in inputs]).long()
        return F.cross_entropy(logits, labels, ignore_index=255) + self.dice(logits, labels)


class SmpTrainer:
    """Trains an `SmpModel` with a learning rate schedule that follows CPU time."""

    def __init__(self, architecture, learning_rate, dataset):
        """
        Args:
            architecture: one of `ARCHITECTURES`.
            learning_rate: the value during the constant phase.
            dataset: a `real_data.Dataset`.
        """
        opts = ["DATASETS.FOLDER", dataset.directory, "SEED", 0, "DATALOADER.NUM_WORKERS", 0]
        if dataset.is_rotation_invariant:
            opts += ["INPUT.ROTATION", 180, "INPUT.ROTATION_STEP", 90]
        self.cfg = afa_d2.get_config("folder/afa_r18.yaml", opts)
        self.architecture = architecture
        self.learning_rate = learning_rate
        self.dataset = dataset
        torch.manual_seed(0)
        self.model = SmpModel(architecture, self.cfg)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), learning_rate, fused=True)
        self.elapsed_seconds = 0
        self.iteration = 0

    def train_branch(self, minutes):
        """Train to the end of the constant phase, and return a copy trained for all ``minutes``."""
        budget_seconds = 60 * minutes
        self._train_until(budget_seconds * _CONSTANT_LR_FRACTION, budget_seconds)
        branch = copy.deepcopy(self)
        branch._train_until(budget_seconds, budget_seconds)
        return branch

    def compute_miou(self, split, flip):
        """
        Args:
            split: "val" or "test".
            flip: the value of ``TEST.FLIP``.
        """
        cfg = self.cfg.clone()
        cfg.TEST.FLIP = flip
        label_space = get_label_space(cfg.DATASETS.TRAIN[0])
        predictor = afa_d2.Predictor(cfg, self.model.eval(), label_space)
        return afa_d2.evaluate(predictor, self.dataset.directory, split=split)["mIoU"]

    def _train_until(self, stop_seconds, budget_seconds):
        self.model.train()
        batches = build_train_loader(self.cfg).iterate_from(self.iteration)
        while self.elapsed_seconds < stop_seconds:
            start = time.process_time()
            decay = (1 - self.elapsed_seconds / budget_seconds) / (1 - _CONSTANT_LR_FRACTION)
            warmup = (self.iteration + 1) / _WARMUP_ITERATIONS
            self.optimizer.param_groups[0]["lr"] = self.learning_rate * min(warmup, decay, 1)
            self.optimizer.zero_grad()
            self.model(next(batches)).backward()
            self.optimizer.step()
            self.iteration += 1
            self.elapsed_seconds += time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_data_arguments(parser)
    parser.add_argument("--rate", type=float, help="use this learning rate and skip tuning")
    parser.add_argument("--data", nargs="+", choices=BUDGET_MINUTES, default=list(BUDGET_MINUTES))
    parser.add_argument(
        "--only", nargs=2, metavar=("MODEL", "MINUTES"), help="train and evaluate only this run"
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    datasets = prepare_real_datasets(args.data_root, args.work_directory)
    print(describe_hardware(), flush=True)

    def train_and_evaluate(dataset_name, trainer, minutes, split, flip=True):
        branch = trainer.train_branch(minutes)
        file_name = f"smp_{dataset_name}_{trainer.architecture}_{minutes}.pth"
        torch.save(branch.model.state_dict(), args.work_directory / file_name)
        row = {
            "data": dataset_name,
            "model": trainer.architecture,
            "learning_rate": trainer.learning_rate,
            "minutes": minutes,
            "iterations": branch.iteration,
            "split": split,
            "mIoU": branch.compute_miou(split, flip),
        }
        print(json.dumps(row), flush=True)
        return row["mIoU"]

    def tune_learning_rate(architecture):
        mious = {}
        for learning_rate in LEARNING_RATES:
            trainer = SmpTrainer(architecture, learning_rate, datasets["CamVid"])
            mious[learning_rate] = train_and_evaluate(
                "CamVid", trainer, TUNING_MINUTES, "val", flip=False
            )
        # Longer runs favour lower learning rates, so the lowest one wins a tie.
        threshold = max(mious.values()) - _MIOU_TIE_MARGIN
        return min(learning_rate for learning_rate, miou in mious.items() if miou > threshold)

    learning_rates = {x: args.rate or tune_learning_rate(x) for x in ARCHITECTURES}
    for name in args.data:
        dataset = datasets[name]
        if args.only:
            architecture, minutes = args.only
            trainer = SmpTrainer(architecture, learning_rates[architecture], dataset)
            train_and_evaluate(name, trainer, int(minutes), dataset.evaluation_split)
            continue
        first_budget, *longer_budgets = BUDGET_MINUTES[name]
        trainers = [SmpTrainer(x, learning_rates[x], dataset) for x in ARCHITECTURES]
        mious = [train_and_evaluate(name, trainer, first_budget, "val") for trainer in trainers]
        best_trainer = trainers[mious.index(max(mious))]
        for minutes in longer_budgets:
            train_and_evaluate(name, best_trainer, minutes, dataset.evaluation_split)


if __name__ == "__main__":
    main()
