# BPNet, randomly initialized and with its original loss, using the data, crops and optimizer of
# camvid/afa_r18.yaml.
_BASE_: ../camvid/bpnet_s3_w32.yaml
DATASETS:
  TRAIN: ("afa_camvid_train",)
  TEST: ("afa_camvid_val",)
DATALOADER:
  CLASS_UNIFORM:
    FRACTION: 0.5
    TILE: 120
INPUT:
  SCALE_RANGE: [0.75, 1.75]
  SCALE_CHOICES: []
  ROTATION: 10
  COLOR_JITTER: 0.25
  HUE_JITTER: 0.05
  CROP:
    SIZE: [256, 256]
SOLVER:
  OPTIMIZER: AdamW
  BASE_LR: 0.005
  WEIGHT_DECAY: 0.01
  IMS_PER_BATCH: 4
  WARMUP_ITERS: 50
  MAX_ITER: 2500
OUTPUT_DIR: output/camvid_study/bpnet_s3_w32
