# Scale-space rendering. Published on Cityscapes val: 80.74 mIoU.
_BASE_: average.yaml
MODEL:
  SCALE_FUSION:
    NAME: ScaleSpaceRendering
    TRAIN_SCALES: [0.5, 1.0]
  LOSS:
    SCALE: 0.05
OUTPUT_DIR: output/table7/ssr
