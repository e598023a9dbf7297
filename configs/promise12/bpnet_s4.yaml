# BPNet on PROMISE12's slices. The augmentation and the schedule are not from the paper.
_BASE_: ../base_bpnet_s4.yaml
MODEL:
  SEM_SEG_HEAD:
    NUM_CLASSES: 2
DATASETS:
  TRAIN: ("afa_promise12_train",)
  TEST: ("afa_promise12_val",)
INPUT:
  SCALE_CHOICES: [0.625, 0.8, 1.0, 1.25, 1.6]
  ROTATION: 15
  CROP:
    SIZE: [320, 320]
SOLVER:
  MAX_ITER: 20000
TEST:
  EVAL_PERIOD: 1000
OUTPUT_DIR: output/promise12/bpnet_s4
