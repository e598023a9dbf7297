# For --eval-only: an ensemble of the authors' RGB and HHA models. Published on test: ODS 0.780.
_BASE_: afa_dla34.yaml
MODEL:
  WEIGHTS: afa://nyud/afa_dla34
TEST:
  PARTNER_WEIGHTS: afa://nyud/afa_dla34_hha
  PARTNER_DATASET: afa_nyud_hha_test
OUTPUT_DIR: output/nyud/afa_dla34_rgb_hha
