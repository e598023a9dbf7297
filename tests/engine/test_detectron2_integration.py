"""Integration with Detectron2's trainer, predictor, configs and meta-architectures."""

import copy
import json
import runpy
import sys

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor, DefaultTrainer, HookBase, TrainerBase
from detectron2.evaluation import DatasetEvaluator
from detectron2.modeling import build_backbone, build_model
from detectron2.structures import BitMasks, Boxes, Instances
from detectron2.utils.events import EventStorage, EventWriter, get_event_storage
from detectron2.utils.visualizer import Visualizer
from safetensors.torch import save_file
from timm import create_model

import afa_d2
from afa_d2 import Trainer, UserError, add_afa_config, get_config

from ..helpers import (
    ROOT,
    TINY,
    build_tiny_config,
    build_tiny_model,
    make_random_batch,
    read_validation_scores,
    run_cli,
)

CLASS_NAMES = ["background", "disc", "box", "triangle"]
IMAGE = np.zeros((40, 50, 3), np.uint8)


@pytest.fixture
def build_config(shapes_dataset, tmp_path):
    def build_shapes_config(*opts, name="folder/demo.yaml"):
        return get_config(
            name, [*TINY, "DATASETS.FOLDER", shapes_dataset, "OUTPUT_DIR", tmp_path, *opts]
        )

    return build_shapes_config


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_default_trainer_uses_afa_solver_and_its_checkpoint_predicts(
    build_config, shapes_dataset, tmp_path, precision
):
    trunk_state = create_model("test_resnet").state_dict()
    save_file(trunk_state, tmp_path / "trunk.safetensors")
    weights_opts = [
        "MODEL.WEIGHTS",
        "afa://imagenet",
        "MODEL.BACKBONE.TRUNK_FILE",
        tmp_path / "trunk.safetensors",
    ]
    cfg = build_config(
        *weights_opts,
        "SOLVER.MAX_ITER",
        4,
        "MODEL.PRECISION",
        precision,
        name="folder/afa_r18.yaml",
    )
    trainer = DefaultTrainer(cfg)
    trainer.resume_or_load(resume=False)
    assert torch.equal(trainer.model.backbone.trunk.conv1[0].weight, trunk_state["conv1.0.weight"])
    assert isinstance(trainer.optimizer, torch.optim.AdamW)
    trainer.train()
    metric_rows = [
        json.loads(line) for line in (tmp_path / "metrics.json").read_text().splitlines()
    ]
    assert "loss_ce_dice" in metric_rows[0]
    assert max(x["lr"] for x in trainer.optimizer.param_groups) == 0  # the poly schedule ends at 0

    weights = tmp_path / "model_final.pth"
    with pytest.raises(UserError, match="--config-file"):
        afa_d2.load(weights)
    opts = [*TINY, "DATASETS.FOLDER", shapes_dataset, "MODEL.PRECISION", precision]
    predictor = afa_d2.load(weights, opts, config_file="folder/afa_r18.yaml")
    assert afa_d2.evaluate(predictor, shapes_dataset)["mIoU"] == pytest.approx(
        metric_rows[-1]["sem_seg/mIoU"], abs=0.5
    )
    logits = DefaultPredictor(predictor.cfg)(IMAGE)["sem_seg"]
    np.testing.assert_array_equal(logits.argmax(0), predictor(IMAGE).labels)
    run_cli(
        "predict",
        "--weights",
        weights,
        "--config-file",
        "folder/afa_r18.yaml",
        *opts,
        shapes_dataset / "val/images",
        "--output",
        tmp_path / "out",
    )
    assert predictor.class_names == CLASS_NAMES and len(list(tmp_path.glob("out/*.png"))) == 3


def test_default_trainer_is_unchanged_for_non_afa_configs():
    add_afa_config(cfg := get_cfg())
    cfg.SOLVER.OPTIMIZER, cfg.SOLVER.LR_SCHEDULER_NAME = "AdamW", "WarmupPolyLR"
    optimizer = DefaultTrainer.build_optimizer(cfg, torch.nn.Linear(1, 1))
    assert isinstance(optimizer, torch.optim.SGD)
    with pytest.raises(ValueError, match="Unknown LR scheduler"):
        DefaultTrainer.build_lr_scheduler(cfg, optimizer)


class BiasAverageHook(HookBase):
    def before_train(self):
        self.mean = torch.zeros_like(self.trainer.model.sem_seg_head.classifier.bias)

    def after_step(self):
        self.mean.lerp_(self.trainer.model.sem_seg_head.classifier.bias.detach(), 0.5)

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, state):
        self.mean = state["mean"]


class LogitCountEvaluator(DatasetEvaluator):
    def reset(self):
        self.count = 0

    def process(self, inputs, outputs):
        self.count += outputs[0]["sem_seg"].numel()

    def evaluate(self):
        return {"sem_seg": {"mIoU": 1.0, "logits": self.count}}


@pytest.mark.slow
def test_trainer_supports_custom_hooks_writers_and_builders_across_resume(build_config, tmp_path):
    written_metrics = []

    class RecordingWriter(EventWriter):
        def write(self):
            written_metrics.append({key: x for key, (x, _) in get_event_storage().latest().items()})

    class CustomTrainer(Trainer):
        @classmethod
        def build_optimizer(cls, cfg, model):
            return torch.optim.RMSprop(model.parameters(), 1e-3)

        @classmethod
        def build_lr_scheduler(cls, cfg, optimizer):
            return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        @classmethod
        def build_evaluator(cls, cfg, dataset_name):
            return LogitCountEvaluator()

        def build_writers(self):
            return [*super().build_writers(), RecordingWriter()]

    def train_until(run_name, max_iter):
        trainer = CustomTrainer(
            build_config("OUTPUT_DIR", tmp_path / run_name, "SOLVER.MAX_ITER", max_iter)
        )
        trainer.resume_or_load()
        trainer.register_hooks([hook := BiasAverageHook()])
        trainer.train()
        assert isinstance(trainer, TrainerBase)
        return hook.mean

    train_until("resumed", 2)
    assert torch.equal(train_until("resumed", 4), train_until("whole", 4))
    assert (written_metrics[-1]["lr"], written_metrics[-1]["afa_folder_val/logits"]) == (
        1e-3 / 8,
        3 * 4 * 64 * 64,
    )


@pytest.mark.slow
def test_user_config_inherits_packaged_config_and_adds_keys(shapes_dataset, tmp_path):
    path = tmp_path / "own.yaml"
    path.write_text(
        "_BASE_: folder/demo.yaml\nTRACKER:\n  NAME: a\nMODEL:\n  EMA:\n    DECAY: 0.9\n"
        "SOLVER:\n  PATIENCE: 3\n"
    )
    with pytest.raises(UserError, match=r"no key SOLVER\.PATIENCE.*train_net\.py"):
        get_config(path)
    opts = [
        *TINY,
        "DATASETS.FOLDER",
        shapes_dataset,
        "OUTPUT_DIR",
        tmp_path,
        "MODEL.EMA.DECAY",
        "0.5",
    ]
    Trainer(get_config(path, opts, lambda cfg: cfg.SOLVER.update(PATIENCE=1))).train()
    for cfg in afa_d2.load(tmp_path / "model_final.pth").cfg, get_config(tmp_path / "config.yaml"):
        assert (cfg.TRACKER.NAME, cfg.MODEL.EMA.DECAY, cfg.SOLVER.PATIENCE) == ("a", 0.5, 3)


@pytest.mark.parametrize(
    "text", ["SOLVR:\n  MAX_ITER: 1", "MAX_ITER: 1", "NECK:\n  NODE: CA", "solver:\n  MAX_ITER: 1"]
)
def test_misspelled_key_is_not_accepted_as_custom_key(tmp_path, text):
    (tmp_path / "own.yaml").write_text(f"_BASE_: camvid/afa_r18.yaml\n{text}\n")
    with pytest.raises(UserError, match="Did you mean"):
        get_config(tmp_path / "own.yaml")


@pytest.mark.parametrize(
    "case", ["saved config", "data gone", "folder config", "another dataset's"]
)
def test_default_predictor_metadata_has_checkpoint_classes(trained_run_directory, tmp_path, case):
    config_file, opts = {
        "saved config": (trained_run_directory / "config.yaml", []),
        "data gone": (
            trained_run_directory / "config.yaml",
            ["DATASETS.FOLDER", tmp_path / "gone"],
        ),
        "folder config": ("folder/afa_dla34.yaml", []),
        "another dataset's": (
            "camvid/afa_dla34.yaml",
            [*TINY, "MODEL.SEM_SEG_HEAD.NUM_CLASSES", 4],
        ),
    }[case]
    predictor = DefaultPredictor(
        get_config(config_file, [*opts, "MODEL.WEIGHTS", trained_run_directory / "model_final.pth"])
    )
    assert predictor.metadata.stuff_classes == CLASS_NAMES
    drawing = Visualizer(IMAGE, predictor.metadata).draw_sem_seg(torch.full((40, 50), 2))
    assert [text.get_text() for text in drawing.ax.texts] == ["box"]


def build_detectron2_config(*opts):
    add_afa_config(cfg := get_cfg())
    cfg.merge_from_list(
        ["MODEL.DEVICE", "cpu", "MODEL.BACKBONE.NAME", "build_afa_pyramid_backbone"]
    )
    cfg.merge_from_list(["MODEL.FPN.OUT_CHANNELS", 32, *opts])
    return cfg


@pytest.mark.parametrize(
    "name, levels", [("build_afa_backbone", "2"), ("build_afa_pyramid_backbone", "23456")]
)
def test_afa_backbone_outputs_match_output_shape(name, levels):
    backbone = build_backbone(build_detectron2_config("MODEL.BACKBONE.NAME", name))
    actual = {key: x.shape[1:3] for key, x in backbone(torch.zeros(2, 3, 64, 64)).items()}
    assert actual == {k: (x.channels, 64 // x.stride) for k, x in backbone.output_shape().items()}
    assert list(actual) == [f"p{level}" for level in levels] and backbone.size_divisibility == 32


def test_mask_rcnn_trains_and_predicts_with_pyramid_backbone():
    levels = ["p2", "p3", "p4", "p5"]
    cfg = build_detectron2_config(
        *("MODEL.MASK_ON", True, "MODEL.RPN.IN_FEATURES", [*levels, "p6"]),
        *("MODEL.ROI_HEADS.NAME", "StandardROIHeads", "MODEL.ROI_HEADS.IN_FEATURES", levels),
        *("MODEL.ROI_BOX_HEAD.NAME", "FastRCNNConvFCHead", "MODEL.ROI_BOX_HEAD.NUM_FC", 1),
        *("MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION", 2, "MODEL.RPN.POST_NMS_TOPK_TEST", 20),
    )
    model, boxes = build_model(cfg), Boxes(torch.tensor([[8.0, 8, 40, 40]]))
    ground_truth = {
        "gt_boxes": boxes,
        "gt_classes": torch.tensor([1]),
        "gt_masks": BitMasks(torch.ones(1, 64, 64)),
    }
    batch = [
        {"image": x["image"], "instances": Instances((64, 64), **ground_truth)}
        for x in make_random_batch(2, 64, 64)
    ]
    with EventStorage():
        sum((losses := model(batch)).values()).backward()
    assert (
        losses["loss_mask"] > 0 and model.backbone.neck.fuse.channel.expand.weight.grad is not None
    )
    assert all(x.grad is not None for x in model.backbone.parameters() if x.requires_grad)
    with torch.no_grad():
        assert model.eval()(batch)[0]["instances"].has("pred_masks")


@pytest.mark.slow
@pytest.mark.parametrize(
    "backbone, head",
    [
        ("build_afa_pyramid_backbone", "SemSegFPNHead"),
        ("build_afa_backbone", "OCRHead"),
        ("build_resnet_fpn_backbone", "OCRHead"),
    ],
)
def test_train_net_trains_detectron2_semantic_segmentor(
    shapes_dataset, tmp_path, monkeypatch, backbone, head
):
    (tmp_path / "stock.yaml").write_text(f"""
        MODEL:
          META_ARCHITECTURE: SemanticSegmentor
          PIXEL_STD: [58, 58, 58]
          BACKBONE: {{NAME: {backbone}, TRUNK: test_resnet, FREEZE_AT: 0}}
          RESNETS: {{DEPTH: 18, RES2_OUT_CHANNELS: 64, NORM: BN,
            OUT_FEATURES: [res2, res3, res4, res5]}}
          FPN: {{IN_FEATURES: [res2, res3, res4, res5], OUT_CHANNELS: 32}}
          SEM_SEG_HEAD: {{NAME: {head}, CONVS_DIM: 32}}
        INPUT: {{MIN_SIZE_TRAIN: [64], MIN_SIZE_TEST: 0, SCALE_RANGE: [1, 1], HUE_JITTER: 0}}
        SOLVER: {{OPTIMIZER: AdamW, BASE_LR: 0.01, MAX_ITER: 40, WARMUP_ITERS: 0, IMS_PER_BATCH: 2}}
        SEED: 0
    """)
    arguments = [
        "--config-file",
        tmp_path / "stock.yaml",
        "DATASETS.FOLDER",
        shapes_dataset,
        "OUTPUT_DIR",
        tmp_path,
    ]
    monkeypatch.setattr(sys, "argv", ["train_net.py", *map(str, arguments)])
    runpy.run_path(str(ROOT / "train_net.py"), run_name="__main__")
    predictor = afa_d2.load(tmp_path / "model_final.pth")
    assert type(predictor.model).__name__ == "SemanticSegmentor"
    assert (
        afa_d2.evaluate(predictor, shapes_dataset) == read_validation_scores(tmp_path)
        and read_validation_scores(tmp_path)["mIoU"] > 35
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "opts, frozen_prefixes",
    [
        (["MODEL.BACKBONE.FREEZE_AT", 1], ("backbone.trunk.conv1", "backbone.trunk.bn1")),
        (
            ["MODEL.BACKBONE.FREEZE_AT", 2],
            ("backbone.trunk.conv1", "backbone.trunk.bn1", "backbone.trunk.layer1"),
        ),
        (["MODEL.BACKBONE.FREEZE_AT", 5], ("backbone.",)),
    ],
)
def test_freeze_at_freezes_weights_and_running_statistics(build_config, opts, frozen_prefixes):
    trainer = Trainer(build_config(*opts, "MODEL.ACTIVATION_CHECKPOINTING", True))
    before = copy.deepcopy(trainer.model.state_dict())
    trainer.train()
    unchanged_keys = {
        key for key, x in trainer.model.state_dict().items() if torch.equal(x, before[key])
    }
    backbone_keys = {key for key in before if key.startswith("backbone.")}
    assert unchanged_keys & backbone_keys == {
        key for key in before if key.startswith(frozen_prefixes)
    }


@pytest.mark.parametrize("key", ["MODEL.BACKBONE.NORM", "MODEL.SEM_SEG_HEAD.NORM"])
def test_norm_key_selects_norm_layer(key):
    def select_modules(model):
        is_backbone_key = key == "MODEL.BACKBONE.NORM"
        return {
            k: x for k, x in model.named_modules() if k.startswith("backbone") == is_backbone_key
        }

    batch_norm_names = {
        k
        for k, x in select_modules(build_tiny_model()).items()
        if isinstance(x, torch.nn.BatchNorm2d)
    }
    group_norm_model = build_tiny_model(key, "GN", "TEST.SCALES", [0.5, 1.0])
    assert {
        k for k, x in select_modules(group_norm_model).items() if isinstance(x, torch.nn.GroupNorm)
    } == batch_norm_names
    frozen_modules = select_modules(build_tiny_model(key, "FrozenBN").train())
    assert not any(
        frozen_modules[k].running_mean.any() or frozen_modules[k].weight.requires_grad
        for k in batch_norm_names
    )
    build_model(build_tiny_config(key, "FrozenBN")).load_state_dict(build_tiny_model().state_dict())
