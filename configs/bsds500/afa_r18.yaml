# A short schedule for a CPU. It trains on the train split only, so val can select the checkpoint.
_BASE_: afa_dla34.yaml
MODEL:
  ACTIVATION: relu
  BACKBONE:
    TRUNK: resnet18.a1_in1k
  NECK:
    CHANNEL_NORM: none
    WIDTHS: [16, 32, 64, 64]
DATASETS:
  TRAIN: ("afa_bsds500_train",)
  TEST: ("afa_bsds500_val",)
INPUT:
  FIT: auto
  SCALE_CHOICES: [0.75, 1.0, 1.25]
  CROP:
    SIZE: [256, 256]
SOLVER:
  OPTIMIZER: AdamW
  LR_SCHEDULER_NAME: WarmupPolyLR
  BASE_LR: 0.01
  BACKBONE_LR_FACTOR: 0.1
  WEIGHT_DECAY: 0.01
  WEIGHT_DECAY_NORM: 0.0
  IMS_PER_BATCH: 4
  MAX_ITER: 2000
  WARMUP_ITERS: 50
TEST:
  EVAL_PERIOD: 500
OUTPUT_DIR: output/bsds500/afa_r18
