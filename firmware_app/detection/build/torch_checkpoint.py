"""Reads a PyTorch state dict, in the legacy or the zip format, without PyTorch."""

import io
import pickle
import zipfile
from collections import OrderedDict
from typing import IO, Any, NamedTuple

import numpy as np

from firmware_app.geometry import Floats

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_DTYPES = {"FloatStorage": "<f4", "LongStorage": "<i8"}


class _Tensor(NamedTuple):
    """A view of a storage. `offset` and `strides` count elements."""

    storage_key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _RestrictedUnpickler(pickle.Unpickler):
    """Resolves only the globals of a state dict, and imports nothing."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin-1")  # for checkpoints saved by Python 2
        self.storage_dtypes: dict[str, np.dtype[Any]] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: _Tensor(*arguments[:4])
        if module == "torch" and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        raise pickle.UnpicklingError(f"the global {module}.{name} is not allowed")

    def persistent_load(self, persistent_id: Any) -> Any:
        _, dtype, storage_key, *_ = persistent_id
        self.storage_dtypes[storage_key] = np.dtype(dtype)
        return storage_key


def read_state_dict(content: bytes) -> dict[str, Floats]:
    """Return the tensors of a `torch.save` file. Malformed `content` may raise any Exception."""
    file = io.BytesIO(content)
    if content.startswith(b"PK"):
        with zipfile.ZipFile(file) as archive:
            entries = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
        unpickler = _RestrictedUnpickler(io.BytesIO(entries["data.pkl"]))
        state = unpickler.load()
        storages = {key: entries[f"data/{key}"] for key in unpickler.storage_dtypes}
    else:
        # Five pickles: the magic number, a version, system information, the object, storage keys.
        magic, _, _ = (_RestrictedUnpickler(file).load() for _ in range(3))
        if magic != _LEGACY_MAGIC:
            raise pickle.UnpicklingError("the magic number is not PyTorch's")
        unpickler = _RestrictedUnpickler(file)
        state = unpickler.load()
        storages = {}
        for key in _RestrictedUnpickler(file).load():
            element_count = int.from_bytes(file.read(8), "little")
            storages[key] = file.read(element_count * unpickler.storage_dtypes[key].itemsize)
    tensors: dict[str, Floats] = {}
    for name, (key, offset, shape, strides) in state.get("state_dict", state).items():
        dtype = unpickler.storage_dtypes[key]
        # numpy rejects a view that exceeds its buffer. DataParallel adds the prefix "module.".
        tensors[name.removeprefix("module.")] = np.ndarray(
            shape,
            dtype,
            storages[key],
            offset * dtype.itemsize,
            [s * dtype.itemsize for s in strides],
        )
    return tensors
