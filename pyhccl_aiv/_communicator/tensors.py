"""Validation and conversion of PyTorch tensors. Nothing here imports PyTorch before the user has."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._native.communicator import view_dlpack
from .dtypes import resolve_dtype


def is_tensor(array: object) -> bool:
    """Returns whether `array` is a `torch.Tensor`."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(array, torch.Tensor)


def find_exchange_api(array_type: type) -> object:
    """Returns DLPack's C table for plain tensors, or None. A subclass may keep its data elsewhere."""
    torch = sys.modules.get("torch")
    is_plain = torch and array_type in (torch.Tensor, torch.nn.Parameter)
    return getattr(array_type, "__dlpack_c_exchange_api__", None) if is_plain else None


def get_autograd_api() -> tuple[Callable[[Any], None], dict[str, Any], str]:
    """Returns the function that increments a version counter, and where the forward AD level is stored.

    PyTorch has no public query for that level, and `unpack_dual` is too slow to call on every tensor.
    """
    autograd = sys.modules["torch"].autograd
    return autograd.graph.increment_version, vars(autograd.forward_ad), "_current_level"


def validate_tensor(tensor: Any, name: str, device_type: str) -> None:
    """Rejects a tensor whose elements are not in its own strided storage on `device_type`."""
    torch = sys.modules["torch"]
    if tensor.device.type != device_type or tensor.layout != torch.strided:
        raise TypeError(
            f"{name} must be a dense tensor on the CPU or an NPU, not {tensor.layout} on {tensor.device}"
        )
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, which keeps its data elsewhere: pass the tensor in it"
        )


def validate_no_overlap(name: str, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> None:
    """Rejects an output in which two elements share memory. `strides` and `itemsize` have the same unit."""
    if 0 in shape or itemsize == 0:
        return
    axes = sorted((abs(stride), length) for stride, length in zip(strides, shape, strict=True) if length > 1)
    extent = itemsize
    for stride, length in axes:
        if stride < extent:
            break
        extent += stride * (length - 1)
    else:
        return
    if axes[0][0] >= itemsize:  # The axes interleave, so only the offsets themselves can tell.
        offsets = np.zeros(1, np.int64)
        for stride, length in axes:
            offsets = np.add.outer(np.arange(length) * stride, offsets).ravel()
        if np.diff(np.sort(offsets)).min() >= itemsize:
            return
    raise ValueError(
        f"{name} is an expanded view or overlaps itself (shape {tuple(shape)}, strides {tuple(strides)}), "
        "so it cannot be written"
    )


def copy_values(destination: Any, source: Any) -> None:
    """Copies between tensors outside autograd. Only inference mode allows writing every kind of tensor."""
    with sys.modules["torch"].inference_mode():
        destination.copy_(source)


def view_storage(tensor: Any, name: str) -> NDArray[Any]:
    """Returns an ndarray over the memory of a CPU tensor that has no conjugate or negative bit."""
    torch = sys.modules["torch"]
    # After `numpy()` PyTorch would never again resize the storage, as FSDP does.
    try:
        try:
            return view_dlpack(torch.to_dlpack(tensor.detach()))
        except BufferError:  # DLPack has no code for the dtype.
            dtype = resolve_dtype(tensor.dtype)
            words = tensor.detach().view(getattr(torch, f"int{8 * dtype.itemsize}"))
            return view_dlpack(torch.to_dlpack(words)).view(dtype)
    except (TypeError, BufferError, RuntimeError) as error:
        raise TypeError(f"{name}, a tensor of {tensor.dtype}, cannot be read: {error}") from error


def wrap_as_tensor(array: NDArray[Any], dtype: Any) -> Any:
    """Returns a tensor of the PyTorch dtype `dtype` that shares the memory of `array`."""
    torch = sys.modules["torch"]
    if array.dtype.type.__module__ == "numpy":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(dtype)
