# The real-time BPNet. Published: 77.2 mIoU on val, 76.3 on test.
_BASE_: ../base_bpnet.yaml
MODEL:
  SEM_SEG_HEAD:
    NUM_CLASSES: 19
DATASETS:
  TRAIN: ("afa_cityscapes_train",)
  TEST: ("afa_cityscapes_val",)
INPUT:
  CROP:
    SIZE: [896, 896]
SOLVER:
  MAX_ITER: 117000  # as many images as the authors' 104,000 batches of 9
TEST:
  EVAL_PERIOD: 5000
OUTPUT_DIR: output/cityscapes/bpnet_s3_w32
