# The authors' test-server model ("cv 3"). It trains on val, so its val score is not held out.
_BASE_: afa_dla102x.yaml
MODEL:
  ACTIVATION: leaky_relu
DATASETS:
  TRAIN: ("afa_cityscapes_train", "afa_cityscapes_val")
DATALOADER:
  CLASS_UNIFORM:
    EXTRA_OFF_EPOCH: 250
INPUT:
  CROP:
    SIZE: [1024, 1024]
SOLVER:
  IMS_PER_BATCH: 16
  BASE_LR: 0.015
  MAX_ITER: 59727  # 275 epochs of 3475 images
  POLY_LR_STAIRS: 275
OUTPUT_DIR: output/cityscapes/afa_dla102x_trainval
