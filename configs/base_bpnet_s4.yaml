# BPNet-S4. Its width is not published; 48 matches the size of ResNet-101, which its paper
# compares it with.
_BASE_: base_bpnet.yaml
MODEL:
  BACKBONE:
    WIDTH: 48
  NECK:
    STAGES: 4
    DROPOUT: 0.2
  SEM_SEG_HEAD:
    CONVS_DIM: 48
    AUX_CONVS_DIM: 48
  LOSS:
    LEVEL_FACTORS: [0.4, 0.4, 0.4, 0.7]
