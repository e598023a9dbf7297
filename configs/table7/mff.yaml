# aux_heads.yaml with multiple feature fusion: AFA-DLA. Published on Cityscapes val: 77.08 mIoU.
_BASE_: aux_heads.yaml
MODEL:
  NECK:
    MULTIPLE_FUSION: authors
OUTPUT_DIR: output/table7/mff
