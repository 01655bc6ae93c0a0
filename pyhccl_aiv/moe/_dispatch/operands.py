"""Conversions between the arrays and tensors of users and the NumPy arrays that the native code takes."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._communicator.arrays import read_array
from ..._communicator.npu_tensors import is_npu_tensor
from ..._communicator.tensors import is_tensor, wrap_as_tensor
from ..._native.moe import view_array_as_tensor, view_tensor_as_array

type Array = NDArray[Any]

FLOAT_TYPES = ("float32", "float64", "float16", "bfloat16")


@functools.cache
def get_dtype_name(dtype: np.dtype[Any]) -> str:
    """Returns `str(dtype)`, which NumPy takes microseconds to compute."""
    return str(dtype)


def validate_float_type(name: str, dtype: np.dtype[Any]) -> None:
    if get_dtype_name(dtype) not in FLOAT_TYPES:
        raise TypeError(f"{name} must be float32, float64, float16 or bfloat16, not {dtype}")


def as_array(name: str, operand: Any) -> Array:
    """Returns a view of an array or CPU tensor, or an array with the values of a list."""
    if type(operand) is np.ndarray:
        return operand
    if (
        type(operand).__name__ == "AsyncCollectiveTensor"
    ):  # Tensor parallelism returns these, as gradients too.
        operand = operand.wait()
    return np.asarray(operand) if isinstance(operand, list | tuple) else read_array(operand, name)


def as_contiguous_array(name: str, operand: Any) -> Array:
    """Returns `operand` on the host, C-contiguous and in native byte order. Copies only if necessary."""
    if type(operand) is not np.ndarray:
        if (view := view_tensor_as_array(operand)) is not None:
            return view
        operand = as_array(name, operand.detach().cpu() if is_npu_tensor(operand) else operand)
    array: Array = operand
    if array.flags.c_contiguous and array.dtype.isnative:
        return array
    return array.astype(array.dtype.newbyteorder("="), order="C")


def to_tensor(array: Array) -> Any:
    """Returns a CPU tensor that shares the memory of `array`. PyTorch must have been imported."""
    torch = sys.modules["torch"]
    tensor = view_array_as_tensor(array, torch.Tensor)
    return wrap_as_tensor(array, getattr(torch, get_dtype_name(array.dtype))) if tensor is None else tensor


def select_wrapper(operand: Any) -> Callable[[Array], Any]:
    """Returns the function that gives a result the kind and device of `operand`."""
    if type(operand) is np.ndarray or not is_tensor(operand):
        return np.asarray
    if operand.is_cpu:
        return to_tensor
    return lambda array: to_tensor(array).to(operand.device)
