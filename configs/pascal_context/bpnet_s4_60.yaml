# bpnet_s4.yaml with a background class for all other labels.
_BASE_: bpnet_s4.yaml
MODEL:
  SEM_SEG_HEAD:
    NUM_CLASSES: 60
DATASETS:
  TRAIN: ("afa_pascal_context_60_train",)
  TEST: ("afa_pascal_context_60_val",)
OUTPUT_DIR: output/pascal_context/bpnet_s4_60
