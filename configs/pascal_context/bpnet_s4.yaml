# BPNet on PASCAL-Context's 59 classes. The crop size and the schedule are not from the paper.
_BASE_: ../base_bpnet_s4.yaml
MODEL:
  SEM_SEG_HEAD:
    NUM_CLASSES: 59
DATASETS:
  TRAIN: ("afa_pascal_context_59_train",)
  TEST: ("afa_pascal_context_59_val",)
INPUT:
  CROP:
    SIZE: [512, 512]
SOLVER:
  MAX_ITER: 160000
TEST:
  EVAL_PERIOD: 10000
OUTPUT_DIR: output/pascal_context/bpnet_s4
