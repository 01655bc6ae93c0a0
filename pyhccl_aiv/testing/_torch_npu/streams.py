"""Devices, their task queues, streams and events.

torch_npu puts operators in a queue for each device, and a thread submits them to their streams. The stub
emulates that thread's worst case: a task is submitted only when something drains the queue. So a launch that
skips the drain, or uses another stream, reads stale data.
"""

import contextlib
import ctypes
import functools
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Self

import torch

from ... import mock
from . import acl

_POOL_STREAM_COUNT = 32
_FAST_LAUNCH_AND_SYNC = 3
_FAILURE_MODE_ATTRIBUTE, _STOP_ON_FAILURE = 1, 1
_EVENT_SYNC = 1

type DeviceLike = torch.device | str | int | None


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.device_index: int | None = None
        self.streams: dict[int, Stream] = {}
        # PyTorch creates an autograd thread only for device 0 of a backend written in Python.
        torch.autograd.set_multithreading_enabled(False)


_thread = _ThreadState()
_devices: dict[int, "Device"] = {}
_devices_lock = threading.RLock()


class Device:
    """An initialized device: its ACL context, task queue and streams."""

    def __init__(self, index: int) -> None:
        if not mock.is_strict():
            raise RuntimeError(
                "the torch_npu stub needs the strict mock, but this process used the mock before "
                "enable_npu_stub() was called. Call it first, or before spawn()."
            )
        self.index = index
        self._pid = os.getpid()
        self._tasks: deque[Callable[[], object]] = deque()
        self._drain_lock = threading.RLock()
        previous_context = acl.get_current_context()
        acl.call("aclrtSetDevice", index)
        self.context = acl.get_current_context()
        if previous_context:
            acl.call("aclrtSetCurrentContext", previous_context)
        self.streams: dict[int, Stream] = {}  # By stream id; 0 is the default stream.
        self.pool_stream_ids = itertools.cycle(range(1, _POOL_STREAM_COUNT + 1))

    def is_inherited(self) -> bool:
        return self._pid != os.getpid()

    @contextlib.contextmanager
    def use_context(self) -> Iterator[None]:
        previous_context = acl.get_current_context()
        acl.call("aclrtSetCurrentContext", self.context)
        try:
            yield
        finally:
            if previous_context not in (0, self.context):
                acl.call("aclrtSetCurrentContext", previous_context)

    def call(self, function: str, *args: object) -> None:
        with self.use_context():
            acl.call(function, *args)

    def get_output(self, function: str, *args: object, position: int = 0) -> int:
        with self.use_context():
            return acl.get_output(function, *args, position=position)

    def enqueue(self, task: Callable[[], object]) -> None:
        self._tasks.append(task)

    def enqueue_call(self, function: str, *args: object) -> None:
        self.enqueue(functools.partial(acl.call, function, *args))

    def drain(self) -> None:
        with self._drain_lock, self.use_context():
            while self._tasks:
                self._tasks.popleft()()

    def get_stream(self, stream_id: int) -> "Stream":
        with _devices_lock:
            if stream_id not in self.streams:
                self.streams[stream_id] = Stream._create(self, stream_id)
            return self.streams[stream_id]

    def has_capture(self) -> bool:
        return any(stream.is_capturing() for stream in list(self.streams.values()))

    def synchronize(self) -> None:
        for stream in list(self.streams.values()):
            stream.synchronize()


def count_devices() -> int:
    return acl.get_output("aclrtGetDeviceCount")


def get_device_index(device: DeviceLike = None) -> int:
    """Returns the index of `device`, or that of this thread's current device if it has none."""
    if isinstance(device, str | torch.device):
        if (device := torch.device(device)).type != "npu":
            raise ValueError(f"expected an NPU device, not {device}")
        device = device.index
    if device is not None and device >= 0:
        return device
    if _thread.device_index is None and acl.get_current_context():
        _thread.device_index = acl.get_output("aclrtGetDevice")
    return _thread.device_index or 0


def get_device(device: DeviceLike = None) -> Device:
    index = get_device_index(device)
    with _devices_lock:
        if is_in_forked_child():
            raise RuntimeError("Cannot re-initialize NPU in forked subprocess. Use the 'spawn' start method.")
        if index not in _devices:
            _devices[index] = Device(index)
        return _devices[index]


def list_initialized_devices() -> list[Device]:
    return [device for device in _devices.values() if not device.is_inherited()]


def is_in_forked_child() -> bool:
    return any(device.is_inherited() for device in _devices.values())


def set_device(device: DeviceLike) -> None:
    selected = get_device(device)
    acl.call("aclrtSetCurrentContext", selected.context)
    _thread.device_index = selected.index


def get_current_stream(device: DeviceLike = None) -> "Stream":
    selected = get_device(device)
    return _thread.streams.get(selected.index) or selected.get_stream(0)


def set_stream(stream: "Stream") -> None:
    set_device(stream.device_index)
    _thread.streams[stream.device_index] = stream


class Stream:
    """`torch.npu.Stream`. As in torch_npu, streams come from a pool in rotation and are never destroyed."""

    device_type = torch._C._autograd.DeviceType.PrivateUse1.value
    owner: Device
    handle: int
    stream_id: int
    # What submitted tasks still use: pinned buffers and host functions.
    retained: deque[object]
    # The exceptions of operators that ran after their call had returned.
    errors: deque[Exception]

    def __new__(cls, device: DeviceLike = None, priority: int = 0) -> "Stream":
        owner = get_device(device)
        return owner.get_stream(next(owner.pool_stream_ids))

    @classmethod
    def _create(cls, owner: Device, stream_id: int) -> Self:
        stream = object.__new__(cls)
        stream.owner, stream.stream_id, stream.retained, stream.errors = owner, stream_id, deque(), deque()
        stream.handle = owner.get_output("aclrtCreateStreamWithConfig", 0, _FAST_LAUNCH_AND_SYNC)
        value = (ctypes.c_uint64 * 2)(_STOP_ON_FAILURE)
        owner.call("aclrtSetStreamAttribute", stream.handle, _FAILURE_MODE_ATTRIBUTE, value)
        return stream

    @property
    def device_index(self) -> int:
        return self.owner.index

    @property
    def device(self) -> torch.device:
        return torch.device("npu", self.device_index)

    @property
    def npu_stream(self) -> int:
        """The `aclrtStream`. Reading it drains the queue of the current device, which may not be its own."""
        get_device().drain()
        return self.handle

    def get_capture(self) -> int:
        """Returns the handle of the graph that this stream is capturing into, or 0."""
        return self.owner.get_output("aclmdlRICaptureGetInfo", self.handle, None, position=2)

    def is_capturing(self) -> bool:
        return bool(self.get_capture())

    def enqueue_copy(self, destination: int, source: int, nbytes: int, kind: int) -> None:
        self.owner.enqueue_call("aclrtMemcpyAsync", destination, nbytes, source, nbytes, kind, self.handle)

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        return self.wait_for_completion(0)

    def synchronize(self) -> None:
        self.wait_for_completion(-1)

    def wait_for_completion(self, timeout_ms: int) -> bool:
        """Returns whether the stream finished within `timeout_ms`, which is -1 for no limit."""
        retained = list(self.retained)
        self.owner.drain()
        try:
            if timeout_ms:
                self.owner.call("aclrtSynchronizeStreamWithTimeout", self.handle, timeout_ms)
            elif self.owner.get_output("aclrtStreamQuery", self.handle, position=1):
                return False
        except acl.AclError as error:
            if error.code == acl.SYNC_TIMEOUT:
                return False
            raise
        for resource in retained:
            with contextlib.suppress(ValueError):  # Another thread has released it.
                self.retained.remove(resource)
        if self.errors:
            cause = self.errors.popleft()
            raise RuntimeError(f"an earlier operator on this stream failed: {cause}") from cause
        return True

    def __repr__(self) -> str:
        return f"<torch_npu.npu.Stream device={self.device} npu_stream={self.handle:#x}>"


class Event:
    """`torch.npu.Event`, without timing. It belongs to the device of the first stream that records it."""

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._owner: Device | None = None
        self.npu_event = 0

    def record(self, stream: Stream | None = None) -> None:
        stream = stream or get_current_stream()
        if self._owner is None:
            self._owner = stream.owner
            self.npu_event = stream.owner.get_output("aclrtCreateEventExWithFlag", _EVENT_SYNC)
        if self._owner is not stream.owner:
            raise RuntimeError(
                f"the event is on npu:{self._owner.index}, but the stream is on {stream.device}"
            )
        stream.owner.enqueue_call("aclrtRecordEvent", self.npu_event, stream.handle)

    def wait(self, stream: Stream | None = None) -> None:
        stream = stream or get_current_stream()
        if self._owner is None:
            return
        if self._owner is not stream.owner:
            self._owner.drain()
        stream.owner.enqueue_call("aclrtStreamWaitEvent", stream.handle, self.npu_event)
        # The wait can make the stream join a capture, and another device's queue can destroy the event.
        if self._owner is not stream.owner or self._owner.has_capture():
            stream.owner.drain()

    def query(self) -> bool:
        if self._owner is None:
            return True
        self._owner.drain()
        return bool(self._owner.get_output("aclrtQueryEventStatus", self.npu_event, position=1))

    def synchronize(self) -> None:
        if self._owner is not None:
            self._owner.drain()
            self._owner.call("aclrtSynchronizeEventWithTimeout", self.npu_event, -1)

    def __del__(self) -> None:
        if self._owner is not None:
            self._owner.enqueue_call("aclrtDestroyEvent", self.npu_event)


@contextlib.contextmanager
def use_device(device: DeviceLike) -> Iterator[None]:
    """`torch.npu.device`. A negative index selects nothing."""
    previous_index = get_device_index()
    set_device(device)
    try:
        yield
    finally:
        set_device(previous_index)


@contextlib.contextmanager
def use_stream(stream: Stream | None) -> Iterator[None]:
    """`torch.npu.stream`. It also selects the stream's device."""
    if stream is None:
        yield
        return
    with use_device(stream.device_index):
        previous_stream = get_current_stream()
        set_stream(stream)
        try:
            yield
        finally:
            set_stream(previous_stream)
