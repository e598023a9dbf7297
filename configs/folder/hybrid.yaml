# convolutional.yaml with a frozen DINOv2 for stride 16, and the first two stages of ResNet-18 for
# strides 4 and 8.
_BASE_: convolutional.yaml
MODEL:
  BACKBONE:
    TRUNK: vit_small_patch14_dinov2.lvd142m
    FROZEN_BLOCKS: 12
    NORM: FrozenBN  # batch statistics of four crops are unreliable on heterogeneous images
  NECK:
    WIDTHS: [48, 128]
SOLVER:
  BACKBONE_LR_FACTOR: 0.015  # for blocks that are not frozen
OUTPUT_DIR: output/folder/hybrid
