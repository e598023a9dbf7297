# The authors' recipe on the original release, with RCF's 96 augmented copies of each image
# generated on the fly. Published on test: ODS 0.812.
_BASE_: ../base_boundary.yaml
DATASETS:
  TRAIN: ("afa_bsds500_train", "afa_bsds500_val")
  TEST: ("afa_bsds500_test",)
INPUT:
  SCALE_CHOICES: [0.5, 1.0, 1.5]
  RANDOM_FLIP: horizontal
  ROTATION: 180
  ROTATION_STEP: 22.5
  CROP:
    SIZE: [416, 416]
SOLVER:
  MAX_ITER: 25200  # 14 epochs of 28800 copies
  STEPS: (14400, 21600)
OUTPUT_DIR: output/bsds500/afa_dla34
