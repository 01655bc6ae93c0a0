"""Gives the native calls contiguous memory for the arrays that their fast paths do not handle."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._native.communicator import view_dlpack
from .dtypes import has_padding
from .npu_tensors import NpuOperand, is_npu_tensor
from .tensors import (
    copy_values,
    is_tensor,
    validate_no_overlap,
    validate_tensor,
    view_storage,
    wrap_as_tensor,
)


class HostOperand:
    """An `x` or `out` in host memory. The native `BorrowedArray` uses its attributes and methods.

    Attributes:
        buffer: Contiguous, aligned memory in native byte order: the array's own, or a staging buffer.
        is_staged: Whether `buffer` is a staging buffer.
        tensor: The argument, if it is a `torch.Tensor`.
    """

    __slots__ = ("_view", "buffer", "is_staged", "tensor")
    on_device = False

    def __init__(self, view: NDArray[Any], name: str, is_output: bool, tensor: Any = None) -> None:
        flags, dtype = view.flags, view.dtype
        if is_output and not flags.writeable:
            raise ValueError(f"{name} is read-only")
        self._view = self.buffer = view
        self.tensor = tensor
        self.is_staged = not (flags.c_contiguous and flags.aligned and dtype.byteorder in "=|") or (
            is_output and has_padding(dtype)
        )
        if self.is_staged:
            if is_output:
                validate_no_overlap(name, view.shape, view.strides, view.itemsize)
            self.buffer = np.empty(view.shape, to_native_byte_order(dtype))

    def copy_in(self) -> None:
        """Fills the staging buffer."""
        self.buffer[...] = self._view

    def copy_out(self) -> None:
        """Copies the staging buffer back."""
        _copy_fields(self._view, self.buffer)

    def wrap_result(self, result: NDArray[Any]) -> Any:
        """Returns a new result as a tensor if this input is one."""
        return result if self.tensor is None else wrap_as_tensor(result, self.tensor.dtype)


class _LazyViewOperand(HostOperand):
    """A CPU tensor with the conjugate or negative bit, whose memory does not hold its logical values."""

    __slots__ = ("_alias", "_staging_tensor")

    def __init__(self, tensor: Any, name: str, is_output: bool) -> None:
        if is_output:
            validate_no_overlap(name, tensor.shape, tensor.stride(), 1)
        self._alias = tensor.data
        self._staging_tensor = sys.modules["torch"].empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        super().__init__(view_storage(self._staging_tensor, name), name, is_output, tensor)
        self.is_staged = True

    def copy_in(self) -> None:
        copy_values(self._staging_tensor, self._alias)

    def copy_out(self) -> None:
        copy_values(self._alias, self._staging_tensor)


def create_operand(array: Any, name: str, is_output: bool) -> HostOperand | NpuOperand:
    """Validates the argument `name` of a collective, without reading its elements."""
    if type(array) is np.ndarray:
        return HostOperand(array, name, is_output)
    if is_npu_tensor(array):
        return NpuOperand(array, name, is_output)
    if not is_tensor(array):
        return HostOperand(_view_buffer(array, name, is_output), name, is_output)
    validate_tensor(array, name, "cpu")
    if array.is_conj() or array.is_neg():
        return _LazyViewOperand(array, name, is_output)
    return HostOperand(view_storage(array, name), name, is_output, array)


def read_array(array: Any, name: str) -> NDArray[Any]:
    """Returns the logical values of an array in host memory, as a view where possible."""
    if is_npu_tensor(array):
        raise TypeError(f"{name} is on an NPU, but must be in host memory")
    if not is_tensor(array):
        return _view_buffer(array, name, False)
    validate_tensor(array, name, "cpu")
    return view_storage(array.resolve_conj().resolve_neg(), name)


def may_overlap(counts: Any, array: Any) -> bool:
    """Returns whether an argument of counts or displacements may share memory with the host array `array`."""
    if isinstance(counts, list | tuple):
        return any(may_overlap(item, array) for item in counts if type(item) is not int)
    try:
        return np.may_share_memory(read_array(counts, "counts"), read_array(array, "out"))
    except TypeError:  # `counts` is not an array.
        return False


def to_native_byte_order(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Returns the dtype in which a result is given. The fields of a record keep their byte order."""
    return dtype if dtype.byteorder in "=|" else dtype.newbyteorder("=")


def _copy_fields(destination: NDArray[Any], source: NDArray[Any]) -> None:
    """Copies field by field, as NumPy may copy a whole record with its padding."""
    if destination.dtype.names is None:
        destination[...] = source
    else:
        for name in destination.dtype.names:
            _copy_fields(destination[name], source[name])


def _view_buffer(array: Any, name: str, is_output: bool) -> NDArray[Any]:
    """Returns a plain ndarray over a NumPy object, or over one that has the buffer protocol or DLPack."""
    if isinstance(array, np.ndarray | np.generic):
        if hasattr(type(array), "mask"):
            raise TypeError(f"{name} is a masked array, and its mask would be lost: pass {name}.filled()")
        if is_output and isinstance(array, np.generic):
            raise ValueError(f"{name} is a NumPy scalar, which is read-only: pass a 0-d array")
        return np.asarray(array)
    try:
        return np.asarray(memoryview(array))
    except (TypeError, ValueError, BufferError) as error:  # The buffer protocol has no format for bfloat16.
        if not hasattr(array, "__dlpack__"):
            raise TypeError(
                f"{name} must be an array, a tensor, or have the buffer protocol or DLPack; "
                f"it is a {type(array).__name__}"
            ) from error
    try:
        return view_dlpack(_export_dlpack(array))
    except (TypeError, BufferError, RuntimeError) as error:
        raise TypeError(f"{name} cannot be read through DLPack: {error}") from error


def _export_dlpack(array: Any) -> object:
    try:
        return array.__dlpack__(max_version=(1, 0))
    except TypeError:  # The exporter predates DLPack 1.0.
        return array.__dlpack__()
