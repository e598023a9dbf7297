# hybrid.yaml for a GPU: a larger transformer whose later blocks are trained, the OCR head, and
# two scales.
_BASE_: hybrid.yaml
MODEL:
  BACKBONE:
    TRUNK: vit_base_patch14_dinov2.lvd142m
    FROZEN_BLOCKS: 6
  NECK:
    WIDTHS: [96, 256]
  SEM_SEG_HEAD:
    NAME: OCRHead
    CONVS_DIM: 128
    DROPOUT: 0.05
    LOGIT_SCALE: 1.0
  SCALE_FUSION:
    NAME: NormalisedRendering
    WIDTH: 32
    TRAIN_SCALES: [0.5, 1.0]
  LOSS:
    SCALE: 0.05
DATALOADER:
  DECODED_GB: 4.0
INPUT:
  CROP:
    SIZE: [512, 512]
SOLVER:
  BASE_LR: 0.003
  LAYER_DECAY: 0.8
  IMS_PER_BATCH: 8
TEST:
  SCALES: [0.5, 1.0]
OUTPUT_DIR: output/folder/hybrid_gpu
