# BPNet-S3-W32 as described in its paper, randomly initialized, with its authors' optimizer.
_BASE_: base.yaml
MODEL:
  WEIGHTS: ""
  BACKBONE:
    NAME: BPNetStem
    WIDTH: 32
  NECK:
    NAME: BPNetNeck
    NODE: AMA
    STAGES: 3
    DROPOUT: 0.1
  SEM_SEG_HEAD:
    NAME: ConvHead
    CONVS_DIM: 32
    AUX_CONVS_DIM: 32
    DROPOUT: 0.0
  SCALE_FUSION:
    NAME: Average
    TRAIN_SCALES: [1.0]
  LOSS:
    BCE: 0.0
    RMI: 0.0
    OHEM: 1.0
    DICE: 1.6
    AUXILIARY: main
    SCALE: 0.0
    LEVEL: 1.0
    LEVEL_FACTORS: [0.4, 0.4, 0.7]
INPUT:
  SCALE_CHOICES: [0.75, 1.0, 1.25, 1.5, 1.75, 2.0]
  ROTATION: 0
  COLOR_JITTER: 0.0
  HUE_JITTER: 0.0
SOLVER:
  IMS_PER_BATCH: 8
  WARMUP_ITERS: 0
  WEIGHT_DECAY: 0.0005
  WEIGHT_DECAY_NORM: 0.0
  WEIGHT_DECAY_BIAS: 0.0
CUDNN_BENCHMARK: True
