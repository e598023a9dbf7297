# CBAM after each linear node. Published on Cityscapes val: 75.70 mIoU.
_BASE_: linear.yaml
MODEL:
  NECK:
    NODE: CBAM
OUTPUT_DIR: output/table7/cbam
