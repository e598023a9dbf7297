# The authors' recipe on RCF's BSDS500 and PASCAL lists. Published on test: ODS 0.810.
_BASE_: ../base_boundary.yaml
DATASETS:
  TRAIN: ("afa_bsds500_rcf_train", "afa_pascal_rcf_train")
  TEST: ("afa_bsds500_test",)
INPUT:
  CROP:
    SIZE: [416, 416]
SOLVER:
  MAX_ITER: 61258  # 20 epochs of 49006 images
  STEPS: (30629, 49006)
OUTPUT_DIR: output/bsds500/afa_dla34_pascal
