"""Reading the tensors of a Lightning checkpoint without running the code that it pickles."""

import io
import pickle
import tarfile
import zipfile
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..utils.errors import UserError
from .serialization import verify_checksums

_ALLOWED = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): torch._utils._rebuild_tensor_v2,
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
}


class _Inert:
    """A placeholder for any pickled class or function, which discards its arguments."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...
    def __call__(self, *args: Any) -> "_Inert":
        return self

    def __setstate__(self, state: Any) -> None: ...
    def __setitem__(self, key: Any, value: Any) -> None: ...
    def append(self, item: Any) -> None: ...
    def add(self, item: Any) -> None: ...


class _TensorUnpickler(pickle.Unpickler):
    # torch's own weights_only reader stops at the first hyper-parameter object.
    def find_class(self, module: str, name: str) -> Any:
        # New objects each time, because a pickle can set attributes on what it is handed.
        if allowed := _ALLOWED.get((module, name)):
            return lambda *args: allowed(*args)  # type: ignore[operator]
        return type("Inert", (_Inert,), {})


def read_lightning_weights(path: Path) -> dict[str, Tensor]:
    """Return the tensors of the file's ``state_dict``."""
    reader = SimpleNamespace(
        __name__="tensors_only",
        Unpickler=_TensorUnpickler,
        load=lambda file, **options: _TensorUnpickler(file, **options).load(),
    )
    try:
        _check_archive_type(path)
        verify_checksums(path)
        content = torch.load(path, "cpu", reader, weights_only=False)
        weights = dict(content.get("state_dict", content))
    except Exception as error:  # a damaged or foreign pickle fails in many ways
        raise UserError(
            f"Cannot read {path} as one of the authors' checkpoints: {error!r}. Check the path, "
            "or download the file again."
        ) from error
    return {key: x for key, x in weights.items() if isinstance(key, str) and isinstance(x, Tensor)}


def _check_archive_type(path: Path) -> None:
    """Reject the archive types that torch.load would read without the restricted unpickler."""
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
    if is_zip:
        with zipfile.ZipFile(path) as archive:
            if any(name.endswith("constants.pkl") for name in archive.namelist()):
                raise io.UnsupportedOperation("it is a TorchScript program")
    elif tarfile.is_tarfile(path):
        raise io.UnsupportedOperation("it is a tar archive")
