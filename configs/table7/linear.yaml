# DLA-Up on DLA-34: linear nodes, one scale, no OCR. Published on Cityscapes val: 74.43 mIoU.
_BASE_: ../cityscapes/afa_dla34.yaml
MODEL:
  NECK:
    NODE: Linear
    MULTIPLE_FUSION: none
  SEM_SEG_HEAD:
    NAME: LinearHead
  SCALE_FUSION:
    NAME: Average
    TRAIN_SCALES: [1.0]
  LOSS:
    AUXILIARY: ce
    SCALE: 0.0
    LEVEL: 0.0
TEST:
  SCALES: [1.0]
  PERIODIC_SCALES: []
OUTPUT_DIR: output/table7/linear
