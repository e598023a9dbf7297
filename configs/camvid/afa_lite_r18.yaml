# The lite model on ResNet-18: fewer channels in the neck, OCR head and SSR, at output stride 4.
_BASE_: afa_dla34.yaml
MODEL:
  BACKBONE:
    TRUNK: resnet18.a1_in1k
  NECK:
    WIDTHS: [32, 64, 128]
  SEM_SEG_HEAD:
    CONVS_DIM: 64
    COMMON_STRIDE: 4
  SCALE_FUSION:
    WIDTH: 32
SOLVER:
  MAX_ITER: 1300
TEST:
  EVAL_PERIOD: 650
OUTPUT_DIR: output/camvid/afa_lite_r18
