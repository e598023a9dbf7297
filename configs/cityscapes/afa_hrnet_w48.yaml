# Table 3: HRNet with multiple feature fusion instead of concatenation.
# Published on val: 80.41 mIoU.
_BASE_: hrnet_w48.yaml
MODEL:
  NECK:
    MULTIPLE_FUSION: authors
  SEM_SEG_HEAD:
    CONVS_DIM: 48
OUTPUT_DIR: output/cityscapes/afa_hrnet_w48
