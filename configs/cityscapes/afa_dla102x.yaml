# The paper's Cityscapes model. Published on val: 85.00 mIoU, and 85.14 with TEST.SEGFIX True.
_BASE_: afa_dla34.yaml
MODEL:
  BACKBONE:
    TRUNK: dla102x
DATASETS:
  EXTRA: ("afa_cityscapes_train_auto",)
DATALOADER:
  CLASS_UNIFORM:
    EXTRA_CLASSES: [3, 4, 6, 7, 9, 11, 12, 13, 14, 15, 16, 17, 18]
    EXTRA_OFF_EPOCH: 350
TEST:
  SCALES: [0.5, 1.0, 1.5, 1.75, 2.0]
  FLIP: True
OUTPUT_DIR: output/cityscapes/afa_dla102x
