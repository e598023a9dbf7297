"""Importing this registers the built-in datasets as ``afa_<dataset>_<split>``."""

from . import bdd100k, boundary_sets, camvid, cityscapes, pascal_context, prostate

__all__ = ["bdd100k", "boundary_sets", "camvid", "cityscapes", "pascal_context", "prostate"]
