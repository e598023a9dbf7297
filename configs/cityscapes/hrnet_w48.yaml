# Table 3: HRNetV2-W48. Published on val: 78.48 mIoU.
_BASE_: ../base_table3.yaml
MODEL:
  BACKBONE:
    NAME: build_hrnet_backbone
    TRUNK: hrnet_w48
  NECK:
    NAME: HRNetNeck
  SEM_SEG_HEAD:
    CONVS_DIM: 720
    KERNEL_SIZE: 1
    DROPOUT: 0.0
    COMMON_STRIDE: 4
OUTPUT_DIR: output/cityscapes/hrnet_w48
