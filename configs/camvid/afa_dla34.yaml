# The full model, with OCR and SSR, on a short schedule.
_BASE_: ../base_short.yaml
MODEL:
  SEM_SEG_HEAD:
    NUM_CLASSES: 11
DATASETS:
  TRAIN: ("afa_camvid_train",)
  TEST: ("afa_camvid_val",)
SOLVER:
  MAX_ITER: 10000
TEST:
  SCALES: [0.5, 1.0]
  EVAL_PERIOD: 1000
OUTPUT_DIR: output/camvid/afa_dla34
