# A custom dataset with a convolutional trunk. `afa-d2 train DATA` sets the data-dependent keys.
_BASE_: afa_r18.yaml
MODEL:
  NECK:
    NODE: Guided
    MULTIPLE_FUSION: none
    WIDTHS: [48, 96, 128]
  SEM_SEG_HEAD:
    LOGIT_SCALE: 3.0
  LOSS:
    RMI: 0.5
    DICE: 0.0  # in a short run Dice can suppress a class that is absent from most batches
    WEIGHT_CORRECTION: 0.5
DATALOADER:
  DECODED_GB: 2.0
INPUT:
  SCALE_RANGE: [0.65, 1.4]
SOLVER:
  OPTIMIZER: Muon
  BASE_LR: 0.007
  POLY_LR_POWER: 0.7
TEST:
  EVAL_PERIOD: 0
OUTPUT_DIR: output/folder/convolutional
