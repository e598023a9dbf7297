# Channel attention only. Published on Cityscapes val: 75.54 mIoU.
_BASE_: linear.yaml
MODEL:
  NECK:
    NODE: CA
OUTPUT_DIR: output/table7/ca
