# Table 3: FCN on a dilated ResNet-50. Published on val: 75.52 mIoU.
_BASE_: ../base_table3.yaml
MODEL:
  BACKBONE:
    NAME: build_dilated_backbone
    TRUNK: resnet50c
  NECK:
    NAME: FCNNeck
    WIDTHS: [512]
  SEM_SEG_HEAD:
    CONVS_DIM: 0
    AUX_CONVS_DIM: 256
    COMMON_STRIDE: 8
OUTPUT_DIR: output/cityscapes/fcn_r50
