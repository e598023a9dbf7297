# A custom dataset in an hour on one CPU core. Set DATASETS.FOLDER; classes.txt lists the classes.
# AFA on ResNet-18 at output stride 4, with a linear classifier and one training scale.
_BASE_: ../base_short.yaml
MODEL:
  ARCHITECTURE_FROM_WEIGHTS: True
  BACKBONE:
    TRUNK: resnet18.a1_in1k
  NECK:
    WIDTHS: [64, 64, 128]
    ATTENTION_WIDTH: 16
  SEM_SEG_HEAD:
    NAME: ConvHead
    CONVS_DIM: 0
    DROPOUT: 0.0
    LOGIT_SCALE: 16.0
    COMMON_STRIDE: 4
  SCALE_FUSION:
    NAME: Average
    TRAIN_SCALES: [1.0]
  LOSS:
    BCE: 0.0
    RMI: 0.25
    CE: 1.0
    DICE: 1.6
    AUXILIARY: ce
    SCALE: 0.0
    LEVEL: 0.0
DATASETS:
  TRAIN: ("afa_folder_train",)
  TEST: ("afa_folder_val",)
INPUT:
  SCALE_RANGE: [0.75, 1.75]
SOLVER:
  BASE_LR: 0.005
  BACKBONE_LR_FACTOR: 0.2
  IMS_PER_BATCH: 4
  MAX_ITER: 2500
  CHECKPOINT_PERIOD: 500
TEST:
  FLIP: True  # gains about 1 mIoU point and doubles the inference time
  EVAL_PERIOD: 1250
OUTPUT_DIR: output/folder/afa_r18
