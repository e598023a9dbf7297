# student_small.yaml with a wider neck. `afa-d2 distill` also raises its input resolution.
_BASE_: student_small.yaml
MODEL:
  NECK:
    WIDTHS: [48, 96, 128]
OUTPUT_DIR: output/folder/student_large
