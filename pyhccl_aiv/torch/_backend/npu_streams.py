"""Orders the end of an asynchronous call on NPU tensors with the streams of torch_npu.

Any thread may finish such a call, so its waits and copies go to a completion stream, never to that thread's
current stream: there they would delay the computation that the call should overlap.
"""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


def _get_npu_module() -> Any:
    return sys.modules["torch_npu"].npu


@functools.cache
def get_completion_stream(device: torch.device) -> Any:
    return _get_npu_module().Stream(device)


def is_capturing(device: torch.device) -> bool:
    """Returns whether the current stream of `device` is inside `torch.npu.graph`."""
    npu = _get_npu_module()
    with npu.device(device):
        return bool(npu.is_current_stream_capturing())


class StreamOrder:
    """The events of one call. Create it on the caller's stream.

    Args:
        device: The NPU of the call's tensors.
        tensors: What the call's epilogues access. The allocator must not reuse them before those have run.
    """

    def __init__(self, device: torch.device, tensors: Iterable[Tensor]) -> None:
        self.device = device
        self._stream = get_completion_stream(device)
        self._ready_event = _get_npu_module().current_stream(device).record_event()
        self._end_event: Any = None
        for tensor in tensors:
            if tensor.device == device and tensor.layout == torch.strided:
                tensor.record_stream(self._stream)

    @contextlib.contextmanager
    def use_completion_stream(self) -> Iterator[None]:
        """The block's operators follow the caller's earlier ones, and the call ends with them."""
        with _get_npu_module().stream(self._stream):
            self._stream.wait_event(self._ready_event)
            yield
            self._end_event = self._stream.record_event()

    def has_ended(self) -> bool:
        return self._end_event is None or bool(self._end_event.query())

    def block_current_stream(self) -> None:
        if self._end_event is not None:
            _get_npu_module().current_stream(self.device).wait_event(self._end_event)

    def block_host(self) -> None:
        if self._end_event is not None:
            self._end_event.synchronize()
