# Table 3: U-Net, randomly initialized. Published on val: 62.73 mIoU.
_BASE_: ../base_table3.yaml
MODEL:
  WEIGHTS: ""
  BACKBONE:
    NAME: UNetEncoder
    WIDTH: 64
  NECK:
    NAME: UNetNeck
  SEM_SEG_HEAD:
    CONVS_DIM: 64
    AUX_CONVS_DIM: 64
    COMMON_STRIDE: 1
OUTPUT_DIR: output/cityscapes/unet
