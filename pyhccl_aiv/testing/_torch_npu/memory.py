"""A caching allocator for the mock's device memory, tensors over its blocks, and pinned staging buffers.

As in torch_npu, a freed block is available at once to the next allocation on its stream, even while queued
work still uses it. Only `record_stream` delays that.
"""

import contextlib
import ctypes
import math
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from . import acl, streams

_MIN_BLOCK_BYTES = 512
_UNINITIALIZED_BYTE = 0xFF  # NaN in the floating-point types, so that a read of fresh memory shows.
_DLPACK_EXTENSION_DEVICE = 12  # PyTorch maps it to PrivateUse1.
_OUT_OF_MEMORY = 207001

_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DlpackTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
    )


@dataclass(eq=False)
class _Block:
    address: int
    nbytes: int
    stream: streams.Stream
    graph: int  # The capture that allocated it, or 0. Replays use it, so nothing outside may.
    other_streams: set[streams.Stream] = field(default_factory=set)
    events: list[streams.Event] = field(default_factory=list)


_lock = threading.RLock()
_allocated: dict[int, _Block] = {}
# A tensor can be freed at any point of any thread, so its finalizer only appends to this.
_freed: deque[_Block] = deque()
_available: defaultdict[tuple[streams.Stream, int, int], list[_Block]] = defaultdict(list)
_available_pinned: defaultdict[int, list[int]] = defaultdict(list)
_destroyed_graphs = {0}


def _round_up_size(nbytes: int) -> int:
    """Returns one of eight size classes for each power of two."""
    step = max(_MIN_BLOCK_BYTES, 1 << max(nbytes.bit_length() - 4, 0))
    return math.ceil(nbytes / step) * step


def _allocate_block(nbytes: int, stream: streams.Stream) -> _Block:
    nbytes, graph = _round_up_size(nbytes), stream.get_capture()
    with _lock:
        _collect_freed_blocks()
        if blocks := _available[stream, graph, nbytes]:
            block = blocks.pop()
        else:
            block = _Block(_allocate_device_memory(nbytes, stream.owner), nbytes, stream, graph)
        _allocated[block.address] = block
    return block


def _allocate_device_memory(nbytes: int, device: streams.Device, *, can_retry: bool = True) -> int:
    try:
        address = device.get_output("aclrtMalloc", nbytes, 0)
    except acl.AclError as error:
        if error.code != _OUT_OF_MEMORY:
            raise
        if not can_retry:
            raise torch.OutOfMemoryError(f"NPU out of memory. Tried to allocate {nbytes} bytes.") from error
        empty_cache()
        return _allocate_device_memory(nbytes, device, can_retry=False)
    with contextlib.suppress(acl.AclError):  # A capture forbids it.
        device.call("aclrtMemset", address, nbytes, _UNINITIALIZED_BYTE, nbytes)
    return address


def _collect_freed_blocks() -> None:
    for _ in range(len(_freed)):
        block = _freed.popleft()
        _allocated.pop(block.address, None)
        if block.other_streams or block.events:
            if block.stream.owner.has_capture():
                _freed.append(block)  # Events cannot be recorded or queried for it during a capture.
                continue
            block.events += [stream.record_event() for stream in block.other_streams]
            block.other_streams.clear()
            block.events = [event for event in block.events if not event.query()]
        (_freed if block.events else _available[block.stream, block.graph, block.nbytes]).append(block)


def record_stream(tensor: torch.Tensor, stream: streams.Stream) -> None:
    """Keeps the tensor's block from reuse until `stream` has finished the work queued before it is freed."""
    if not isinstance(stream, streams.Stream):
        raise TypeError(f"record_stream needs a torch.npu.Stream, not {stream!r}")
    block = _allocated.get(tensor.untyped_storage().data_ptr())
    if block and stream is not block.stream:
        block.other_streams.add(stream)


def release_graph_pool(graph: int) -> None:
    _destroyed_graphs.add(graph)


def empty_cache() -> None:
    for device in streams.list_initialized_devices():
        device.synchronize()
    with _lock:
        _collect_freed_blocks()
        for stream, graph, nbytes in list(_available):
            for block in _available.pop((stream, graph, nbytes)) if graph in _destroyed_graphs else ():
                stream.owner.call("aclrtFree", block.address)


def count_allocated_bytes(device: streams.DeviceLike = None) -> int:
    index = streams.get_device_index(device)
    with _lock:
        _collect_freed_blocks()
        return sum(block.nbytes for block in _allocated.values() if block.stream.device_index == index)


def allocate_bytes(nbytes: int, device: streams.DeviceLike) -> torch.Tensor:
    """Returns a uint8 tensor that owns a block of the current stream of `device`."""
    stream = streams.get_current_stream(device)
    # NumPy's DLPack capsule supplies a native deleter. It releases `owner` when PyTorch frees the storage.
    owner = np.empty(1, np.uint8)
    capsule = owner.__dlpack__()
    header = _DlpackTensor.from_address(_get_capsule_pointer(capsule, b"dltensor"))
    header.device_type, header.device_index = _DLPACK_EXTENSION_DEVICE, stream.device_index
    header.data, header.shape[0] = 0, nbytes
    if nbytes:
        block = _allocate_block(nbytes, stream)
        header.data = block.address
        weakref.finalize(owner, _freed.append, block).atexit = False
    return from_dlpack(capsule)


def resize_storage(storage: Any, nbytes: int) -> Any:
    """Moves an `UntypedStorage`, and so all its tensors, to a block of `nbytes`."""
    replacement = allocate_bytes(nbytes, storage.device).untyped_storage()
    if kept_bytes := min(nbytes, storage.nbytes()):
        stream = streams.get_current_stream(storage.device)
        stream.enqueue_copy(replacement.data_ptr(), storage.data_ptr(), kept_bytes, acl.DEVICE_TO_DEVICE)
    # A swap takes only an empty storage or one of equal size.
    storage._swap_data_ptr_(allocate_bytes(0, storage.device).untyped_storage())
    storage._swap_data_ptr_(replacement)
    return storage


def count_spanned_elements(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Returns the number of elements from a tensor's first to its last, gaps included."""
    return 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


def allocate_like(layout: torch.Tensor, device: streams.DeviceLike) -> torch.Tensor:
    """Returns an uninitialized NPU tensor with the dtype, shape and strides of `layout`."""
    nbytes = count_spanned_elements(layout.shape, layout.stride()) * layout.itemsize
    with torch._C._AutoDispatchBelowADInplaceOrView():  # Otherwise autograd would see a view.
        return allocate_bytes(nbytes, device).view(layout.dtype).as_strided(layout.shape, layout.stride())


class PinnedBuffer:
    """Pinned host memory, which returns to a cache when this object is freed."""

    def __init__(self, nbytes: int, device: streams.Device) -> None:
        self.nbytes = _round_up_size(nbytes)
        cache = _available_pinned[self.nbytes]
        with _lock:
            self.address = cache.pop() if cache else device.get_output("aclrtMallocHost", self.nbytes)
        weakref.finalize(self, cache.append, self.address).atexit = False

    def view_as(self, dtype: torch.dtype) -> torch.Tensor:
        return torch.frombuffer((ctypes.c_char * self.nbytes).from_address(self.address), dtype=dtype)
