# The custom dataset recipe (folder/afa_r18.yaml) on CamVid.
_BASE_: ../folder/afa_r18.yaml
MODEL:
  ARCHITECTURE_FROM_WEIGHTS: False
  SEM_SEG_HEAD:
    NUM_CLASSES: 11
DATASETS:
  TRAIN: ("afa_camvid_train",)
  TEST: ("afa_camvid_val",)
OUTPUT_DIR: output/camvid/afa_r18
