# afa_dla169.yaml on one GPU, with gradient accumulation. Batch norm uses micro-batches of 4.
_BASE_: afa_dla169.yaml
MODEL:
  ACTIVATION_CHECKPOINTING: True
SOLVER:
  ACCUMULATION_STEPS: 4
OUTPUT_DIR: output/bdd100k/afa_dla169_1gpu
