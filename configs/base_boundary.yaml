# The authors' boundary detection model and optimizer.
_BASE_: base.yaml
MODEL:
  TASK: boundary
  ACTIVATION: leaky_relu
  NECK:
    CHANNEL_NORM: batch
  SEM_SEG_HEAD:
    NAME: LinearHead
    NUM_CLASSES: 2
  SCALE_FUSION:
    NAME: Average
    TRAIN_SCALES: [1.0]
  LOSS:
    BCE: 1.0
    RMI: 0.0
    SCALE: 0.0
    POSITIVE_WEIGHTS: [1.0, 10.0]
# RCF's lists already contain flipped, scaled and rotated copies.
INPUT:
  FIT: stretch
  SCALE_RANGE: [1.0, 1.0]
  RANDOM_FLIP: none
  ROTATION: 0
SOLVER:
  LR_SCHEDULER_NAME: WarmupMultiStepLR
  WARMUP_ITERS: 0
  IMS_PER_BATCH: 16
