# Common settings for Table 3 of the AFA paper. The paper gives no schedule. Its models come from
# MMSegmentation, so this uses MMSegmentation's: 40,000 iterations on Cityscapes.
_BASE_: base.yaml
MODEL:
  NECK:
    NODE: Linear
    MULTIPLE_FUSION: none
    CHANNEL_NORM: batch
  SEM_SEG_HEAD:
    NAME: ConvHead
    NUM_CLASSES: 19
    DROPOUT: 0.1
  SCALE_FUSION:
    NAME: Average
    TRAIN_SCALES: [1.0]
  LOSS:
    BCE: 0.0
    RMI: 0.0
    CE: 1.0
    AUXILIARY: ce
    SCALE: 0.0
    LEVEL: 0.4
DATASETS:
  TRAIN: ("afa_cityscapes_train",)
  TEST: ("afa_cityscapes_val",)
INPUT:
  ROTATION: 0
  HUE_JITTER: 0.1
  CROP:
    SIZE: [512, 1024]
SOLVER:
  IMS_PER_BATCH: 8
  MAX_ITER: 40000
  BASE_LR_END: 0.0001
  WARMUP_ITERS: 0
  WEIGHT_DECAY: 0.0005
  WEIGHT_DECAY_NORM: 0.0005
TEST:
  EVAL_PERIOD: 4000
CUDNN_BENCHMARK: True
