"""Overlays, legends, contact sheets, plots and tables. Images are (H, W, 3) uint8 RGB."""
