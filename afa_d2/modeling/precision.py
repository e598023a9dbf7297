"""``MODEL.PRECISION``: the dtype that convolutions run in."""

import torch

from .options import select_option


def select_compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype that convolutions run in.

    Args:
        precision: a value of ``MODEL.PRECISION``; "auto" selects the fastest for ``device``.
        device: the device that runs the model.
    """
    dtypes = {
        "auto": _select_fastest_dtype(device),
        "float32": torch.float32,
        "bfloat16": torch.bfloat16,
        "float16": torch.float16,
    }
    return select_option("MODEL.PRECISION", precision, dtypes)


def _select_fastest_dtype(device: torch.device) -> torch.dtype:
    # torch's is_bf16_supported functions also count emulation, which is slower than float32.
    if device.type == "cuda":
        major_version, _ = torch.cuda.get_device_capability(device)
        if major_version > 7:
            return torch.bfloat16
        return torch.float16 if major_version == 7 else torch.float32
    if device.type == "cpu" and torch.backends.mkldnn.is_available() and _has_cpu_bfloat16():
        return torch.bfloat16
    return torch.float32


def _has_cpu_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()
