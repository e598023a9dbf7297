# AFA-DLA with OCR and SSR, and the authors' optimizer.
# afa_d2/config/defaults.py documents the added keys.
VERSION: 2
FORMAT_VERSION: 2
MODEL:
  META_ARCHITECTURE: MultiScaleSegmentor
  WEIGHTS: afa://imagenet
  PIXEL_MEAN: []  # empty: from the checkpoint, or else from the trunk's pretraining
  PIXEL_STD: []
  BACKBONE:
    NAME: build_dla_backbone
    FREEZE_AT: 0
  SEM_SEG_HEAD:
    NAME: OCRHead
    NUM_CLASSES: 0  # 0: inferred from the dataset
    CONVS_DIM: 256
    NORM: SyncBN
    COMMON_STRIDE: 2  # the neck's output stride
INPUT:
  FORMAT: RGB
  MIN_SIZE_TRAIN: (0,)  # train and predict at the original image size
  MAX_SIZE_TRAIN: 100000
  MIN_SIZE_TEST: 0
  MAX_SIZE_TEST: 100000
  CROP:
    ENABLED: True
    TYPE: absolute
SOLVER:
  LR_SCHEDULER_NAME: WarmupPolyLR
  BASE_LR: 0.01
  WARMUP_FACTOR: 0.01
  WARMUP_ITERS: 1000
  WEIGHT_DECAY: 0.0001
  WEIGHT_DECAY_NORM: 0.0001
  CHECKPOINT_PERIOD: 1000
  AMP:
    ENABLED: True  # MODEL.PRECISION selects the dtype
