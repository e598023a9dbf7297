# The inputs of spatial and channel attention are swapped. Published on Cityscapes val: 75.37 mIoU.
_BASE_: linear.yaml
MODEL:
  NECK:
    NODE: Swap
OUTPUT_DIR: output/table7/swap
