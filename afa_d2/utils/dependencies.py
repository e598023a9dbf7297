"""Checks for the packages that only checkpoints and training need."""

from importlib.util import find_spec


def require_detectron2() -> None:
    """Raise `ModuleNotFoundError`, with the install command, unless Detectron2 and timm exist."""
    if find_spec("detectron2") is None:
        raise ModuleNotFoundError(
            "afa_d2 needs Detectron2, which is not on PyPI. Run `make setup` in a clone of afa_d2, "
            "or `conda install -c conda-forge detectron2`, or build it from "
            "https://github.com/facebookresearch/detectron2. Exported models run without it.",
            name="detectron2",
        )
    if find_spec("timm") is None:
        message = 'Checkpoints need timm. In a clone of afa_d2: pip install ".[train]"'
        raise ModuleNotFoundError(message, name="timm")
