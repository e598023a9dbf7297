# The paper's binary fusion. Published on Cityscapes val: 76.14 mIoU.
_BASE_: linear.yaml
MODEL:
  NECK:
    NODE: AFA
OUTPUT_DIR: output/table7/sa_ca
