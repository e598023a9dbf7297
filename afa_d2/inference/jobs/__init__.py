"""Prediction jobs, one class per kind of input file: image, raster, video and volume."""
