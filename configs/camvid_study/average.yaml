# camvid/afa_r18.yaml, trained and tested with the average of two scales.
_BASE_: ../camvid/afa_r18.yaml
MODEL:
  SCALE_FUSION:
    WIDTH: 16
    TRAIN_SCALES: [0.5, 1.0]
  LOSS:
    SCALE: 0.05
TEST:
  SCALES: [0.5, 1.0]
OUTPUT_DIR: output/camvid_study/average
