# BPNet on CamVid's original release. The crop size and the schedule are not from the paper.
_BASE_: ../base_bpnet.yaml
MODEL:
  SEM_SEG_HEAD:
    NUM_CLASSES: 11
DATASETS:
  TRAIN: ("afa_camvid_original_train",)
  TEST: ("afa_camvid_original_val",)
INPUT:
  CROP:
    SIZE: [704, 704]
SOLVER:
  MAX_ITER: 40000
TEST:
  EVAL_PERIOD: 2000
OUTPUT_DIR: output/camvid/bpnet_s3_w32
