# The large BPNet. Published on val, with multi-scale testing: 81.2 mIoU.
_BASE_: ../base_bpnet_s4.yaml
MODEL:
  SEM_SEG_HEAD:
    NUM_CLASSES: 19
DATASETS:
  TRAIN: ("afa_cityscapes_train",)
  TEST: ("afa_cityscapes_val",)
INPUT:
  CROP:
    SIZE: [1024, 1024]
SOLVER:
  MAX_ITER: 160000
TEST:
  EVAL_PERIOD: 5000
OUTPUT_DIR: output/cityscapes/bpnet_s4
