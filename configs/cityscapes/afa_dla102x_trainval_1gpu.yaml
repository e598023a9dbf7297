# afa_dla102x_trainval.yaml on one GPU, with gradient accumulation.
# Batch norm uses micro-batches of 4.
_BASE_: afa_dla102x_trainval.yaml
MODEL:
  ACTIVATION_CHECKPOINTING: True
SOLVER:
  ACCUMULATION_STEPS: 4
OUTPUT_DIR: output/cityscapes/afa_dla102x_trainval_1gpu
