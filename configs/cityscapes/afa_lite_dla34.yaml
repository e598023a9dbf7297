# The lite model with the authors' schedule: fewer channels in the neck, OCR head and SSR, at
# output stride 4.
_BASE_: afa_dla34.yaml
MODEL:
  NECK:
    CHANNEL_NORM: none
    WIDTHS: [32, 64, 128]
  SEM_SEG_HEAD:
    CONVS_DIM: 64
    COMMON_STRIDE: 4
  SCALE_FUSION:
    WIDTH: 32
INPUT:
  FIT: auto
TEST:
  SCALES: [0.5, 1.0]
  PERIODIC_SCALES: []
OUTPUT_DIR: output/cityscapes/afa_lite_dla34
