# Both attention maps are computed from both inputs. Published on Cityscapes val: 75.77 mIoU.
_BASE_: linear.yaml
MODEL:
  NECK:
    NODE: Both
OUTPUT_DIR: output/table7/both
