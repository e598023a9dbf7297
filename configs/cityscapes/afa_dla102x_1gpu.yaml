# afa_dla102x.yaml on one GPU, with gradient accumulation. Batch norm uses micro-batches of 2.
_BASE_: afa_dla102x.yaml
MODEL:
  ACTIVATION_CHECKPOINTING: True
SOLVER:
  ACCUMULATION_STEPS: 4
OUTPUT_DIR: output/cityscapes/afa_dla102x_1gpu
