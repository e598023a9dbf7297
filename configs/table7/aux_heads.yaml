# sa_ca.yaml with auxiliary heads. Published on Cityscapes val: 76.45 mIoU.
_BASE_: sa_ca.yaml
MODEL:
  LOSS:
    LEVEL: 0.05
OUTPUT_DIR: output/table7/aux_heads
