# afa_r18.yaml with DLA-Up's linear nodes, for comparison. They preserve the feature magnitude, so
# LOGIT_SCALE is smaller.
_BASE_: afa_r18.yaml
MODEL:
  NECK:
    NODE: Linear
    MULTIPLE_FUSION: none
  SEM_SEG_HEAD:
    LOGIT_SCALE: 4.0
OUTPUT_DIR: output/camvid/linear_r18
