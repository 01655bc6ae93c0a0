"""The experts' matrix products.

NumPy's BLAS multiplies float32 and float64, so 16-bit operands are widened. On a CPU with bfloat16
instructions, bfloat16 operands go to PyTorch instead. Without them its bfloat16 matmul is far slower. For an
expert with few rows, widening bfloat16 weights would dominate, so a native kernel reads them directly.
"""

import functools
import importlib.util
import os
from typing import Any

import numpy as np

from ..._native.moe import (
    THIN_MATMUL_ALIGNMENT,
    BufferCache,
    compute_weight_gradient,
    convert_rows,
    has_bfloat16_instructions,
    multiply_by_weights,
    supports_thin_matmul,
)
from .._dispatch.operands import Array, get_dtype_name, to_tensor

_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_MAX_THIN_ROWS = 64
_VARIABLE = "PYHCCL_AIV_BFLOAT16_MATMUL"


@functools.cache
def uses_native_bfloat16() -> bool:
    choice = os.environ.get(_VARIABLE) or "auto"
    if choice not in ("auto", "native", "float32"):
        raise ValueError(f"{_VARIABLE} must be auto, native or float32, not {choice!r}")
    if choice == "float32" or (choice == "auto" and not has_bfloat16_instructions()):
        return False
    if importlib.util.find_spec("torch") is None:
        if choice == "native":
            raise ValueError(f"{_VARIABLE}=native needs PyTorch, which is not installed")
        return False
    import torch

    return choice == "native" or torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]


def select_product_type(*operands: Array) -> np.dtype[Any]:
    """Returns the dtype in which the operands are multiplied."""
    sizes = [operand.itemsize for operand in operands]
    if 8 in sizes:
        return _FLOAT64
    is_bfloat16 = 4 not in sizes and all(get_dtype_name(each.dtype) == "bfloat16" for each in operands)
    return operands[0].dtype if is_bfloat16 and uses_native_bfloat16() else _FLOAT32


def multiply_matrices(left: Array, right: Array, out: Array) -> None:
    if not left.size:
        out[...] = 0  # The weight gradient of an expert with no rows.
        return
    dtype = select_product_type(left, right, out)
    if dtype.itemsize == 2:
        import torch

        torch.mm(_as_tensor(left), _as_tensor(right), out=to_tensor(out))
        return
    if dtype == _FLOAT32 and _try_thin_matmul(left, right, out):
        return
    left, right = convert_matrix(left, dtype), convert_matrix(right, dtype)
    if out.dtype == dtype:
        np.matmul(left, right, out)
    else:
        convert_rows(np.matmul(left, right, BufferCache.get_shared().allocate(dtype, out.shape)), out)


def convert_matrix(matrix: Array, dtype: np.dtype[Any]) -> Array:
    """As `astype(dtype, copy=False)`, which is slower for 16-bit types."""
    if matrix.dtype == dtype:
        return matrix
    if matrix.flags.f_contiguous and not matrix.flags.c_contiguous:
        return convert_matrix(matrix.T, dtype).T
    result = BufferCache.get_shared().allocate(dtype, matrix.shape)
    convert_rows(np.ascontiguousarray(matrix), result)
    return result


def _try_thin_matmul(left: Array, right: Array, out: Array) -> bool:
    """Returns False, and computes nothing, unless the native kernels support the operands."""
    if len(left) <= _MAX_THIN_ROWS and left.flags.c_contiguous and _is_thin_matmul_weight(right):
        is_transposed = not right.flags.c_contiguous
        multiply_by_weights(left, right.T if is_transposed else right, is_transposed, out)
        return True
    is_gradient = len(right) <= _MAX_THIN_ROWS and left.flags.f_contiguous and right.flags.c_contiguous
    if is_gradient and _is_thin_matmul_weight(out):
        compute_weight_gradient(left.T, right, out)
        return True
    return False


def _is_thin_matmul_weight(matrix: Array) -> bool:
    return (
        get_dtype_name(matrix.dtype) == "bfloat16"
        and matrix.flags.forc
        and not any(length % THIN_MATMUL_ALIGNMENT for length in matrix.shape)
        and supports_thin_matmul()
    )


def _as_tensor(matrix: Array) -> Any:
    """PyTorch has no tensors that are read-only or have negative strides."""
    return to_tensor(matrix if matrix.flags.writeable and min(matrix.strides) >= 0 else matrix.copy())
