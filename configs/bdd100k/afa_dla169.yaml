# The paper's BDD100K model, with the learning rate of the authors' code.
# Published on val: 67.46 mIoU.
_BASE_: ../base.yaml
MODEL:
  ACTIVATION: leaky_relu
  PIXEL_MEAN: [71.145, 74.715, 73.95]
  PIXEL_STD: [62.985, 67.575, 70.38]
  BACKBONE:
    TRUNK: dla169
  NECK:
    CHANNEL_NORM: batch
  SEM_SEG_HEAD:
    NUM_CLASSES: 19
DATASETS:
  TRAIN: ("afa_bdd100k_train",)
  TEST: ("afa_bdd100k_val",)
DATALOADER:
  CLASS_UNIFORM:
    FRACTION: 0.5
    TILE: 720
INPUT:
  FIT: stretch
  CROP:
    SIZE: [720, 1280]
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.015
  MAX_ITER: 87500  # 200 epochs of 7000 images
  POLY_LR_STAIRS: 200
  BASE_LR_END: 0.0001
TEST:
  SCALES: [0.5, 1.0, 1.5, 2.0]
  FLIP: True
  PERIODIC_SCALES: [0.5, 1.0]
  EVAL_PERIOD: 5000
CUDNN_BENCHMARK: True
OUTPUT_DIR: output/bdd100k/afa_dla169
