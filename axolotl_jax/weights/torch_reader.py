"""Reads the tensors of PyTorch and safetensors checkpoints lazily, without PyTorch.

A `.ckpt`, `.pth` or `.bin` file is a zip archive of a pickle and raw storages. The restricted unpickler resolves only
the globals of `_make_allowed_globals`, each to an inert substitute, so a checkpoint cannot execute code.
"""

import io
import math
import operator
import pickle
import pickletools
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from axolotl_jax.errors import InputError, attribute_errors_to, wrap_read_errors

WEIGHT_SUFFIXES = (".safetensors", ".ckpt", ".pth", ".pt", ".bin")
LFS_POINTER_PREFIX = b"version https://git-lfs"
MAX_PICKLE_BYTES = 2**26
# A pickle can reference one dictionary many times, so the number of names is not bounded by its size.
MAX_ENTRY_COUNT = 1_000_000
MAX_NESTING_DEPTH = 32
# A tensor with overlapping strides, such as the result of `expand`, may have this many elements.
MAX_BROADCAST_ELEMENT_COUNT = 2**24
# The fixed part of a zip local file header ends with two 16-bit lengths: of the file name, and of the extra field.
ZIP_HEADER_LENGTHS_OFFSET = 26
ZIP_HEADER_FIXED_BYTES = 30
_TORCH_STORAGE_DTYPES: dict[str, Any] = {
    "Half": "float16", "BFloat16": jnp.bfloat16, "Float": "float32", "Double": "float64",
    "Bool": "bool", "Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64",
}  # fmt: skip
_SAFETENSORS_DTYPES: dict[str, Any] = {
    "F16": "float16",
    "BF16": jnp.bfloat16,
    "F32": "float32",
    "F64": "float64",
    "I64": "int64",
}


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor in the checkpoint file `path`. Each call of `read` loads its values from that file."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]


def open_tensors(path: Path) -> dict[str, LazyTensor]:
    """Returns the tensors of the checkpoint file `path` by name, without reading their values.

    The keys of nested dictionaries are joined with dots. Values that are not tensors are omitted.
    """
    with wrap_read_errors(path, "a checkpoint"):
        with path.open("rb") as file:
            header = file.read(len(LFS_POINTER_PREFIX))
        if header == LFS_POINTER_PREFIX:
            raise InputError("is a Git LFS pointer, not the weights; run `git lfs pull`")
        if path.suffix.lower() == ".safetensors":
            return _open_safetensors(path)
        if not zipfile.is_zipfile(path):
            if header.startswith(b"PK"):
                raise InputError("the zip archive is truncated")
            raise InputError("not a zip archive, the checkpoint format of PyTorch 1.6 and later")
        with zipfile.ZipFile(path) as archive:
            state_dict = _RestrictedUnpickler(path, archive).load()
    with attribute_errors_to(path):
        return _collect_tensors(state_dict)


def select_by_prefix(tensors: Mapping[str, LazyTensor], prefix: str) -> dict[str, LazyTensor]:
    """Returns the `tensors` whose names start with `prefix`, with that prefix removed."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def _open_safetensors(path: Path) -> dict[str, LazyTensor]:
    def read_tensor(name: str) -> np.ndarray:
        # Reopened for each tensor, because memory-mapped pages count as resident memory until the file is closed.
        with safetensors.safe_open(path, "numpy") as file:
            return file.get_tensor(name)

    tensors = {}
    with safetensors.safe_open(path, "numpy") as file:
        for name in file.keys():  # noqa: SIM118 (it is not a dictionary)
            tensor_slice = file.get_slice(name)
            dtype = np.dtype(_SAFETENSORS_DTYPES[tensor_slice.get_dtype()])
            tensors[name] = LazyTensor(path, tuple(tensor_slice.get_shape()), dtype, partial(read_tensor, name))
    return tensors


def _collect_tensors(state_dict: Any) -> dict[str, LazyTensor]:
    """Returns the tensors of the nested dictionary `state_dict` by dotted name, in depth-first order."""
    if not isinstance(state_dict, dict):
        raise InputError(f"holds a {type(state_dict).__name__}, expected a dictionary of tensors")
    tensors: dict[str, LazyTensor] = {}
    stack = [("", iter(dict.items(state_dict)))]
    for _ in range(MAX_ENTRY_COUNT):
        if not stack:
            return tensors
        if len(stack) > MAX_NESTING_DEPTH:
            break
        prefix, items = stack[-1]
        match next(items, None):
            case None:
                stack.pop()
            case key, LazyTensor() as tensor:
                tensors[f"{prefix}{key}"] = tensor
            case key, dict() as nested:
                stack.append((f"{prefix}{key}.", iter(dict.items(nested))))
    raise InputError(f"its dictionaries exceed {MAX_ENTRY_COUNT:,} entries or {MAX_NESTING_DEPTH} levels")


class _Storage(NamedTuple):
    """The location of a PyTorch storage in the checkpoint file `path`."""

    path: Path
    byte_offset: int
    element_count: int
    dtype: np.dtype


def _rebuild_tensor(
    storage: _Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any
) -> LazyTensor:
    """Returns a strided view of `storage`, which other tensors may share. `offset` and `strides` are in elements."""
    path, byte_offset, element_count, dtype = storage
    offset = operator.index(offset)
    shape = tuple(map(operator.index, shape))
    strides = tuple(map(operator.index, strides))
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0
    max_element_count = max(element_count, MAX_BROADCAST_ELEMENT_COUNT)
    if (
        min(offset, *shape, *strides, 0) < 0
        or offset + span > element_count
        or max(math.prod(filter(None, shape)), *strides, 0) > max_element_count
    ):
        raise InputError(
            f"a tensor with offset {offset}, shape {shape} and strides {strides} is out of the bounds of its storage "
            f"of {element_count} elements; the file is corrupt"
        )

    def read_tensor() -> np.ndarray:
        elements = np.fromfile(path, dtype, span, offset=byte_offset + offset * dtype.itemsize)
        byte_strides = [stride * dtype.itemsize for stride in strides]
        return np.ndarray(shape, dtype, elements.view(np.uint8), strides=byte_strides)

    return LazyTensor(path, shape, dtype, read_tensor)


class _NamespaceStub:
    """Replaces the `argparse.Namespace` that VecSetX's training script saves."""


def _make_allowed_globals() -> dict[str, Any]:
    """Returns the substitute for each global that a pickle may reference.

    The functions are created anew for each file, because a pickle can set attributes on the objects that it references.
    """
    return {
        "collections.OrderedDict": OrderedDict,
        "argparse.Namespace": _NamespaceStub,
        "torch._utils._rebuild_tensor_v2": lambda *arguments: _rebuild_tensor(*arguments),
        "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        **{f"torch.{name}Storage": name for name in _TORCH_STORAGE_DTYPES},
    }


def _check_opcodes(content: bytes) -> None:
    """Checks the lengths and memo indices in the pickle `content`, which the unpickler would allocate unchecked."""
    for opcode, argument, _ in pickletools.genops(content):  # It raises if a length exceeds the remaining bytes.
        if opcode.name.endswith(("PUT", "FRAME")) and isinstance(argument, int) and argument > len(content):
            raise InputError(
                f"its pickle of {len(content):,} bytes has {opcode.name} {argument:,}; the file is corrupt"
            )


class _RestrictedUnpickler(pickle.Unpickler):
    """Loads the `data.pkl` of a PyTorch zip archive, with a `LazyTensor` in place of each tensor."""

    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        entry = next((entry for entry in archive.infolist() if entry.filename.endswith("/data.pkl")), None)
        if entry is None or entry.file_size > MAX_PICKLE_BYTES:
            raise InputError(f"not a PyTorch checkpoint: it has no data.pkl of at most {MAX_PICKLE_BYTES} bytes")
        content = archive.read(entry)
        _check_opcodes(content)
        super().__init__(io.BytesIO(content))
        self._path = path
        self._archive = archive
        self._entry_prefix = entry.filename.removesuffix("data.pkl")
        self._allowed_globals = _make_allowed_globals()
        byte_order_name = f"{self._entry_prefix}byteorder"
        if byte_order_name in archive.namelist():
            with archive.open(byte_order_name) as file:
                if file.read(len(b"little")) != b"little":
                    raise InputError("the byte order is big-endian; only little-endian checkpoints are supported")

    def find_class(self, module: str, name: str) -> Any:
        qualified_name = f"{module}.{name}"
        if qualified_name not in self._allowed_globals:
            raise InputError(
                f"its pickle references {qualified_name}, which is not on the allow-list; it was not loaded"
            )
        return self._allowed_globals[qualified_name]

    def persistent_load(self, persistent_id: tuple[Any, ...]) -> _Storage:
        storage_type, storage_key = persistent_id[1:3]
        entry = self._archive.getinfo(f"{self._entry_prefix}data/{storage_key}")
        dtype = np.dtype(_TORCH_STORAGE_DTYPES[storage_type])
        if entry.compress_type != zipfile.ZIP_STORED:
            raise InputError(f"{entry.filename} was compressed after PyTorch saved it; use the original file")
        # NumPy reads directly from the file, and `zipfile` does not expose the offset of an entry's data.
        with self._path.open("rb") as file:
            file.seek(entry.header_offset + ZIP_HEADER_LENGTHS_OFFSET)
            name_length, extra_length = struct.unpack("<HH", file.read(4))
        byte_offset = entry.header_offset + ZIP_HEADER_FIXED_BYTES + name_length + extra_length
        if byte_offset + entry.file_size > self._path.stat().st_size:
            raise InputError(f"{entry.filename} of {entry.file_size:,} bytes extends beyond the end of the file")
        return _Storage(self._path, byte_offset, entry.file_size // dtype.itemsize, dtype)
