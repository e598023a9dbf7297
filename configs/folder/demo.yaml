# `make demo`: a narrow, randomly initialized DLA-34 with OCR and SSR. Trains in a minute or two.
_BASE_: ../base.yaml
MODEL:
  WEIGHTS: ""
  SEM_SEG_HEAD:
    CONVS_DIM: 32
INPUT:
  SCALE_RANGE: [0.9, 1.1]
  HUE_JITTER: 0.02
  CROP:
    SIZE: [128, 128]
SOLVER:
  OPTIMIZER: AdamW
  BASE_LR: 0.01
  IMS_PER_BATCH: 4
  MAX_ITER: 200
  WARMUP_ITERS: 10
TEST:
  SCALES: [0.5, 1.0]
SEED: 0
