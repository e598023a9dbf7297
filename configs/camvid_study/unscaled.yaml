# Ablation of LOGIT_SCALE in camvid/afa_r18.yaml.
_BASE_: ../camvid/afa_r18.yaml
MODEL:
  SEM_SEG_HEAD:
    LOGIT_SCALE: 1.0
OUTPUT_DIR: output/camvid_study/unscaled
