"""The 12 data types that have AIV kernels, and their aliases."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True)
class DataType:
    """An HCCL data type."""

    name: str
    """NumPy's name for it."""
    code: int
    """Its `HcclDataType` value."""
    itemsize: int
    aliases: tuple[str, ...]

    @property
    def numpy(self) -> "np.dtype[Any]":
        """The NumPy dtype."""
        return to_numpy_dtype(self.name)


DATA_TYPES = (
    DataType("int8", 0, 1, ("int8_t",)),
    DataType("int16", 1, 2, ("i16", "int16_t", "short")),
    DataType("int32", 2, 4, ("i32", "int32_t", "int")),
    DataType("float16", 3, 2, ("fp16", "f16", "half")),
    DataType("float32", 4, 4, ("fp32", "f32", "float", "single")),
    DataType("int64", 5, 8, ("i64", "int64_t", "long")),
    DataType("uint64", 6, 8, ("u64", "uint64_t")),
    DataType("uint8", 7, 1, ("uint8_t",)),
    DataType("uint16", 8, 2, ("u16", "uint16_t")),
    DataType("uint32", 9, 4, ("u32", "uint32_t")),
    DataType("float64", 10, 8, ("fp64", "f64", "double")),
    DataType("bfloat16", 11, 2, ("bf16", "bfp16", "bfloat16_t")),
)
"""Indexed by `code`. `i8` and `u8` are left out: NumPy means 64 bits by them, and others 8."""

_BY_NAME = {name: entry for entry in DATA_TYPES for name in (entry.name, *entry.aliases)}


def to_numpy_dtype(dtype: Any) -> "np.dtype[Any]":
    """Calls `np.dtype`. It imports `ml_dtypes`, which is slow, only for a name that NumPy lacks."""
    import numpy as np

    try:
        return np.dtype(dtype)  # type: ignore[no-any-return]
    except TypeError:
        import ml_dtypes  # noqa: F401 (registers its names with NumPy)

        return np.dtype(dtype)  # type: ignore[no-any-return]


def parse_dtype(dtype: object) -> DataType:
    """Returns the type for a name in any letter case, a NumPy or PyTorch type, or a `DataType`.

    The names `float` and `int` are 32 bits wide, as in HCCL's kernel names, C and PyTorch.
    """
    if isinstance(dtype, DataType):
        return dtype
    name = _get_name(dtype)
    if found := _BY_NAME.get(name.strip().lower().rpartition(".")[2].removeprefix("hccl_data_type_")):
        return found
    known = ", ".join(entry.name for entry in DATA_TYPES)
    raise ValueError(f"no AIV kernel takes the data type {name!r}; they take {known}")


def _get_name(dtype: object) -> str:
    if isinstance(dtype, type):
        import numpy as np

        return np.dtype(dtype).name
    return str(dtype)
