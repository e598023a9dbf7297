# The two scales of average.yaml, weighted by hierarchical multi-scale attention.
_BASE_: average.yaml
MODEL:
  SCALE_FUSION:
    NAME: HierarchicalAttention
OUTPUT_DIR: output/camvid_study/hma
