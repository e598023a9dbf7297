"""Constants that several packages share."""

# The maximum height or width of a crop, a resized image or an exported graph's input, in pixels.
MAX_SIDE = 8192

# File names in a run's output directory.
BEST_CHECKPOINT = "model_best.pth"
FINAL_CHECKPOINT = "model_final.pth"
