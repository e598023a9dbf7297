# The authors' recipe on RCF's NYUDv2 lists. Published on test: ODS 0.762.
_BASE_: ../base_boundary.yaml
DATASETS:
  TRAIN: ("afa_nyud_train",)
  TEST: ("afa_nyud_test",)
INPUT:
  SCALE_RANGE: [0.5, 2.0]
  CROP:
    SIZE: [480, 480]
SOLVER:
  MAX_ITER: 21465  # 54 epochs of 6360 images
  STEPS: (11925, 18285)
OUTPUT_DIR: output/nyud/afa_dla34
