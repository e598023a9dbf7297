# Optimizer and augmentation for a few thousand iterations on a few hundred images.
_BASE_: base.yaml
DATALOADER:
  CLASS_UNIFORM:
    FRACTION: 0.5
    TILE: 120
INPUT:
  SCALE_RANGE: [0.75, 1.5]
  HUE_JITTER: 0.05
  CROP:
    SIZE: [256, 256]
SOLVER:
  OPTIMIZER: AdamW
  BASE_LR: 0.01
  BACKBONE_LR_FACTOR: 0.1
  WEIGHT_DECAY: 0.01
  WEIGHT_DECAY_NORM: 0.0
  IMS_PER_BATCH: 6
  WARMUP_ITERS: 50
  CHECKPOINT_PERIOD: 250
