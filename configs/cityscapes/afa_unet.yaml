# Table 3: U-Net with multiple feature fusion of its last three decoder stages.
# Published on val: 64.42 mIoU.
_BASE_: unet.yaml
MODEL:
  NECK:
    MULTIPLE_FUSION: authors
OUTPUT_DIR: output/cityscapes/afa_unet
