# The two scales of average.yaml, weighted by scale-space rendering.
_BASE_: average.yaml
MODEL:
  SCALE_FUSION:
    NAME: ScaleSpaceRendering
OUTPUT_DIR: output/camvid_study/ssr
