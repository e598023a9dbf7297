# mff.yaml averaged over four test scales. Published on Cityscapes val: 78.56 mIoU.
_BASE_: mff.yaml
TEST:
  SCALES: [0.25, 0.5, 1.0, 2.0]
  PERIODIC_SCALES: [0.5, 1.0]
OUTPUT_DIR: output/table7/average
