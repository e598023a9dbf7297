# afa_dla34.yaml on HHA-encoded depth. Published on test: ODS 0.718.
_BASE_: afa_dla34.yaml
DATASETS:
  TRAIN: ("afa_nyud_hha_train",)
  TEST: ("afa_nyud_hha_test",)
INPUT:
  COLOR_JITTER: 0.0
  HUE_JITTER: 0.0
OUTPUT_DIR: output/nyud/afa_dla34_hha
