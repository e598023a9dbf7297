# The authors' Cityscapes recipe with DLA-34, on the fine labels only, at Table 7's test scales.
_BASE_: ../base.yaml
MODEL:
  NECK:
    CHANNEL_NORM: batch
  SEM_SEG_HEAD:
    NUM_CLASSES: 19
DATASETS:
  TRAIN: ("afa_cityscapes_train",)
  TEST: ("afa_cityscapes_val",)
DATALOADER:
  CLASS_UNIFORM:
    FRACTION: 0.5
    TILE: 1024
INPUT:
  FIT: stretch
  CROP:
    SIZE: [1024, 2048]
SOLVER:
  IMS_PER_BATCH: 8
  MAX_ITER: 139454  # 375 epochs of 2975 images
  POLY_LR_STAIRS: 375
  BASE_LR_END: 0.0001
TEST:
  SCALES: [0.25, 0.5, 1.0, 2.0]
  PERIODIC_SCALES: [0.5, 1.0]
  EVAL_PERIOD: 5000
CUDNN_BENCHMARK: True
OUTPUT_DIR: output/cityscapes/afa_dla34
