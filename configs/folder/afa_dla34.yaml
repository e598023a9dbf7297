# The custom dataset recipe (afa_r18.yaml) with DLA-34.
_BASE_: afa_r18.yaml
MODEL:
  BACKBONE:
    TRUNK: dla34
OUTPUT_DIR: output/folder/afa_dla34
