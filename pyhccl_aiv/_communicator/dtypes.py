"""Maps the dtypes of NumPy, ml_dtypes, PyTorch and DLPack to the communicator's element types."""

import enum
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple, cast

import numpy as np

from .._core.dtypes import DATA_TYPES, parse_dtype, to_numpy_dtype

_HCCL_CODES = {entry.name: entry.code for entry in DATA_TYPES}
_COMPONENT_NAMES = {name: name for name in ("float16", "bfloat16", "float32", "float64")} | {
    "complex32": "float16",
    "bcomplex32": "bfloat16",
    "complex64": "float32",
    "complex128": "float64",
}

# By DLPack type code. The types from bool on have 8 bits.
_DLPACK_BOOL = 6
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_DLPACK_TYPES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", _DLPACK_BOOL: "bool"}
_DLPACK_TYPES |= {code: f"float8_{name}" for code, name in enumerate(_FLOAT8, _DLPACK_BOOL + 1)}


class Kind(enum.IntEnum):
    """The values of the native `Element::Kind`."""

    BOOLEAN = 0
    INTEGER = 1
    INEXACT = 2
    OPAQUE = 3


class ElementType(NamedTuple):
    """The properties of a dtype. All follow from `name`, so they cannot depend on how the dtype was made."""

    name: str
    itemsize: int
    kind: Kind
    transfer_code: int
    """The `HcclDataType` in which kernels transfer it."""
    is_transfer_dtype: bool
    component_code: int | None
    """The floating-point `HcclDataType` of its real components, if HCCL has one."""
    dtype: np.dtype[Any] | None
    """The canonical dtype, if it can be reduced."""


def is_torch_dtype(dtype: object) -> bool:
    """Returns whether `dtype` is a `torch.dtype`, without importing PyTorch."""
    return type(dtype).__module__ == "torch"


def resolve_dtype(dtype: Any) -> np.dtype[Any]:
    """Extends `np.dtype` to PyTorch's dtypes and to names such as `bf16`."""
    if is_torch_dtype(dtype):
        return _resolve_torch_dtype(dtype)
    try:
        return to_numpy_dtype(dtype)
    except TypeError:
        try:
            return parse_dtype(dtype).numpy
        except ValueError:
            raise TypeError(f"NumPy has no dtype {dtype!r}") from None


@functools.cache
def _resolve_torch_dtype(dtype: object) -> np.dtype[Any]:
    return resolve_dtype(str(dtype).removeprefix("torch."))


def find_dlpack_dtype(code: int, bits: int) -> np.dtype[Any] | None:
    """Returns the NumPy dtype for a DLPack type code and width, if there is one."""
    try:
        return to_numpy_dtype(_DLPACK_TYPES[code].format(bits)) if code < _DLPACK_BOOL or bits == 8 else None
    except (KeyError, TypeError):
        return None


def get_kind(dtype: np.dtype[Any]) -> Kind:
    """Classifies `dtype`. The `kind` letters of ml_dtypes do not tell integers from floats."""
    if dtype.type.__module__ == "ml_dtypes":
        return Kind.INTEGER if "int" in dtype.name else Kind.INEXACT
    if dtype.names is not None or dtype.kind not in "biufc":
        return Kind.OPAQUE
    return Kind.BOOLEAN if dtype.kind == "b" else Kind.INTEGER if dtype.kind in "iu" else Kind.INEXACT


def describe_dtype(dtype: np.dtype[Any]) -> ElementType:
    """Returns the element type of a dtype in native byte order."""
    if dtype.hasobject:
        raise TypeError(f"dtype {dtype} holds Python objects, which cannot be sent to another process")
    return _describe_dtype(cast("Hashable", (dtype.type, dtype.str)), dtype)


@functools.lru_cache(maxsize=256)
def _describe_dtype(cache_key: Hashable, dtype: np.dtype[Any]) -> ElementType:
    """`cache_key` tells apart the distinct dtypes that compare equal."""
    name = str(_normalize_record(dtype))
    # Equal record dtypes can have different alignments, so records are transferred as bytes.
    alignment = dtype.alignment if dtype.names is None else 1
    word_bytes = next(size for size in (8, 4, 2, 1) if alignment % size == dtype.itemsize % size == 0)
    kind = get_kind(dtype)
    return ElementType(
        name,
        dtype.itemsize,
        kind,
        _HCCL_CODES.get(name, _HCCL_CODES[f"uint{8 * word_bytes}"]),
        name in _HCCL_CODES,
        _HCCL_CODES[_COMPONENT_NAMES[name]] if name in _COMPONENT_NAMES else None,
        None if kind == Kind.OPAQUE else np.dtype(name),
    )


def _normalize_record(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Keeps a record's names and layout, and drops its alignment flag, titles and `np.record` type."""
    if dtype.subdtype:
        return np.dtype((_normalize_record(dtype.base), dtype.shape))
    if dtype.names is None or dtype.fields is None:
        return dtype
    return np.dtype(
        {
            "names": dtype.names,
            "formats": [_normalize_record(dtype[name]) for name in dtype.names],
            "offsets": [dtype.fields[name][1] for name in dtype.names],
            "itemsize": dtype.itemsize,
        }
    )


def has_padding(dtype: np.dtype[Any]) -> bool:
    """Returns whether some bytes of a record belong to no field. In a multi-field view they hold data."""
    record = dtype.base
    if record.names is None or record.fields is None:
        return False
    end = 0
    for field, offset, *_ in sorted(record.fields.values(), key=lambda entry: entry[1]):
        if offset > end or has_padding(field):
            return True
        end = max(end, offset + field.itemsize)
    return end < record.itemsize
