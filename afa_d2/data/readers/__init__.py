"""Decoding image, mask, volume and video files."""
