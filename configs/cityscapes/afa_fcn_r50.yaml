# Table 3: FCN with binary fusion instead of concatenation. Published on val: 77.88 mIoU.
_BASE_: fcn_r50.yaml
MODEL:
  NECK:
    NODE: AFA
OUTPUT_DIR: output/cityscapes/afa_fcn_r50
