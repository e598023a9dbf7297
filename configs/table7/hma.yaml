# Hierarchical multi-scale attention with 32 channels, as the paper's operation count implies. The
# authors' code has MODEL.SCALE_FUSION.WIDTH 256. Published on Cityscapes val: 80.18 mIoU.
_BASE_: ssr.yaml
MODEL:
  SCALE_FUSION:
    NAME: HierarchicalAttention
OUTPUT_DIR: output/table7/hma
