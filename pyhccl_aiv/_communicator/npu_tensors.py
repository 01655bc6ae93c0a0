"""torch_npu's tensors, which kernels access by address, in the order of the device's current stream."""

import sys
from collections.abc import Sequence
from typing import Any, Self

from .dtypes import resolve_dtype
from .tensors import copy_values, is_tensor, validate_no_overlap, validate_tensor

# The formats that keep elements in logical order: NCHW, ND and NCDHW. The others reorder and pad them.
_PLAIN_FORMATS = (0, 2, 30)


def is_npu_tensor(array: Any) -> bool:
    """Returns whether `array` is a tensor on an NPU."""
    return is_tensor(array) and array.device.type == "npu"


def is_npu_capturing() -> bool:
    """Returns whether this thread is inside `torch.npu.graph`."""
    npu = getattr(sys.modules.get("torch_npu"), "npu", None)
    return npu is not None and bool(npu.is_initialized() and npu.is_current_stream_capturing())


class NpuOperand:
    """An `x`, `out` or new result on an NPU. The native `BorrowedArray` uses its attributes and methods.

    Attributes:
        buffer: A contiguous tensor at `address`: an alias of the argument, or a staging buffer. It keeps the
            storage alive, which `record_stream` cannot do for a stream that torch_npu does not own.
        is_staged: Whether `buffer` is a staging buffer.
        tensor: The argument.
    """

    on_device = True

    def __init__(self, tensor: Any, name: str, is_output: bool) -> None:
        torch_npu = sys.modules["torch_npu"]
        validate_tensor(tensor, name, "npu")
        if (npu_format := int(torch_npu.get_npu_format(tensor))) not in _PLAIN_FORMATS:
            raise ValueError(
                f"{name} has the private format {npu_format}: use torch_npu.npu_format_cast({name}, 2)"
            )
        self.tensor = tensor
        self.dtype = resolve_dtype(tensor.dtype)
        self.shape = tuple(tensor.shape)
        self.device_index: int = tensor.device.index
        self._npu = torch_npu.npu
        self._stream = self._npu.current_stream(tensor.device)
        self._alias = self.buffer = tensor.data
        self.is_staged = not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg()
        if self.is_staged:
            if is_output:
                validate_no_overlap(name, self.shape, tensor.stride(), 1)
            self.buffer = self._allocate_tensor(self.shape)
        self.address: int = self.buffer.data_ptr()
        if tensor.numel() and not self._alias.untyped_storage().nbytes():
            raise ValueError(f"{name} has shape {self.shape}, but its storage has been freed")

    def get_stream(self) -> int:
        """Submits the operators that torch_npu has queued, and returns the current `aclrtStream`."""
        # Reading `npu_stream` drains the task queue of the current device, which need not be the stream's.
        with self._npu.device(self.device_index):
            stream: int = self._npu.current_stream().npu_stream
        if not stream:
            raise RuntimeError("torch_npu could not submit its queued operators; its log gives the cause")
        return stream

    def create_result(self, shape: Sequence[int], is_zeroed: bool) -> Self:
        """Allocates on the stream of the call, although another thread may be running it."""
        with self._npu.stream(self._stream):
            result = type(self)(self._allocate_tensor(shape), "the result", True)
            if is_zeroed:
                result.buffer.zero_()
            self.get_stream()  # Operators on the memory's previous tensor may still be queued.
        return result

    def copy_in(self) -> None:
        """Fills the staging buffer, on the current stream."""
        copy_values(self.buffer, self._alias)

    def copy_out(self) -> None:
        """Copies the staging buffer back, on the current stream."""
        copy_values(self._alias, self.buffer)
        if (stream := self._npu.current_stream(self.buffer.device)) != self._stream:
            self.buffer.record_stream(stream)

    def validate_address(self) -> None:
        """Rejects a replay on a storage that was resized after the capture."""
        if self.buffer.data_ptr() != self.address:
            raise ValueError(
                f"a captured tensor of shape {self.shape} has moved to other memory: capture a new graph"
            )

    def _allocate_tensor(self, shape: Sequence[int]) -> Any:
        return sys.modules["torch"].empty(shape, dtype=self._alias.dtype, device=self._alias.device)
