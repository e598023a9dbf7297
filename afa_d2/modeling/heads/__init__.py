"""Registered heads, and the auxiliary heads on a neck's stages."""

from .base import Head, HeadOutput
from .conv import ConvHead, LinearHead, build_stage_head
from .ocr import OCRHead

__all__ = ["ConvHead", "Head", "HeadOutput", "LinearHead", "OCRHead", "build_stage_head"]
