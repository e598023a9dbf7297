# A real-time student model. `afa-d2 distill` sets the teacher and the data-dependent keys.
_BASE_: convolutional.yaml
MODEL:
  BACKBONE:
    TRUNK: mobilenetv3_large_100.ra_in1k
  NECK:
    NAME: ChainNeck
    NODE: GuidedSum
    WIDTHS: [32, 64, 96]
  LOSS:
    TEACHER: 1.0
    FEATURES: 4.0
    STRIDE: 2
INPUT:
  SCALE_RANGE: [0.75, 1.5]
SOLVER:
  BASE_LR: 0.005
TEST:
  FLIP: False
  PRECISE_BN:
    ENABLED: True
    NUM_ITER: 48
OUTPUT_DIR: output/folder/student_small
