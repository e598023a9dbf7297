# BPNet-S4 on the Medical Segmentation Decathlon's two prostate zones, from T2 and ADC.
_BASE_: ../promise12/bpnet_s4.yaml
MODEL:
  SEM_SEG_HEAD:
    NUM_CLASSES: 3
DATASETS:
  TRAIN: ("afa_msd_prostate_train",)
  TEST: ("afa_msd_prostate_val",)
OUTPUT_DIR: output/msd_prostate/bpnet_s4
