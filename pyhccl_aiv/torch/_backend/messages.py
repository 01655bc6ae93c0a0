"""Point-to-point messages over Gloo, which does not compare a message with its receive buffer.

So a message has two parts: a header with its dtype and element count under the caller's tag, and its data
under a tag that also depends on the header. Data therefore never reaches a buffer of another dtype or size,
and the receiver can post both receives at once.
"""

import struct
import threading
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...errors import HcclError, MismatchError
from .._compat import c10d
from .buffers import CPU, get_input_buffer, get_output_buffer
from .failures import FailureState
from .gloo import MAX_TAG, Gloo, convert_gloo_error
from .npu_streams import StreamOrder
from .transport import Epilogue
from .validation import get_single_element, validate_dense, validate_device
from .work import Work
from .worker import start_thread

_HEADER = struct.Struct("q32s")  # The element count and the dtype's name.

# By group and tag: set once the latest receive from any source has posted its data receive, or has failed.
_last_any_source_receive: weakref.WeakValueDictionary[tuple[int, int], threading.Event]
_last_any_source_receive = weakref.WeakValueDictionary()


class Transfer:
    """A `PendingCall` for Gloo's sends and receives, which cannot be polled.

    Attributes:
        peer: The other rank. None until a receive from any source has its header.
    """

    def __init__(self, peer: int | None, context: str, wait_for_gloo: Callable[["Transfer"], Any]) -> None:
        self.peer = peer
        self._context = context
        self._wait_for_gloo = wait_for_gloo
        self._result: Any = None
        self._error: Exception | None = None
        self._is_started = self._is_finished = False
        self._lock = threading.Lock()

    def wait(self) -> Any:
        self._finish()
        if self._error:
            raise self._error
        return self._result

    def is_completed(self) -> bool:
        self.wait_in_background()
        return self._is_finished

    def wait_in_background(self) -> None:
        if not self._is_started:
            self._is_started = True
            start_thread(self._finish)

    def _finish(self) -> None:
        self._is_started = True
        with self._lock:
            if self._is_finished:
                return
            try:
                self._result = self._wait_for_gloo(self)
            except HcclError as error:
                self._error = error
            except RuntimeError as error:
                self._error = convert_gloo_error(error, self._context)
            self._is_finished = True


class MessageWork(Work):
    """The `Work` of one send or receive."""

    def __init__(
        self, transfer: Transfer, epilogue: Epilogue | None, tensor: Tensor, failures: FailureState
    ) -> None:
        order = StreamOrder(tensor.device, [tensor]) if epilogue and not tensor.is_cpu else None
        super().__init__([(transfer, epilogue)], [tensor], failures, stream_order=order)
        self._transfer = transfer

    def source_rank(self) -> int:
        self.wait()
        assert self._transfer.peer is not None
        return self._transfer.peer


def send_message(gloo: Gloo, failures: FailureState, tensors: list[Tensor], peer: int, tag: int) -> Work:
    tensor = _validate_message(gloo, tensors, peer, tag)
    buffer = get_input_buffer(tensor, CPU)
    header = _encode_header(buffer)
    context = f"rank {gloo.rank()} of {gloo.size()}: send to rank {peer}"
    try:
        works = [
            gloo.send([torch.frombuffer(bytearray(header), dtype=torch.uint8)], peer, tag),
            gloo.send([buffer], peer, _get_data_tag(tag, header)),
        ]
    except RuntimeError as error:
        raise convert_gloo_error(error, context) from error
    transfer = Transfer(peer, context, lambda _: [work.wait() for work in works])
    return MessageWork(transfer, None, tensor, failures)


def receive_message(
    gloo: Gloo, failures: FailureState, tensors: list[Tensor], peer: int | None, tag: int
) -> Work:
    """`peer=None` receives from any rank."""
    tensor = _validate_message(gloo, tensors, peer, tag)
    buffer, epilogue = get_output_buffer(tensor, CPU)
    expected_header, header = _encode_header(buffer), bytearray(_HEADER.size)
    header_buffers, data_tag = (
        [torch.frombuffer(header, dtype=torch.uint8)],
        _get_data_tag(tag, expected_header),
    )
    context = (
        f"rank {gloo.rank()} of {gloo.size()}: recv from {'any rank' if peer is None else f'rank {peer}'}"
    )
    try:
        if peer is None:
            header_work, data_work = gloo.recv_anysource(header_buffers, tag), None
        else:
            header_work, data_work = gloo.recv(header_buffers, peer, tag), gloo.recv([buffer], peer, data_tag)
    except RuntimeError as error:
        raise convert_gloo_error(error, context) from error

    def receive_header(transfer: Transfer) -> int:
        header_work.wait()
        transfer.peer = c10d.get_source_rank(header_work)
        if header != expected_header:
            mismatch = (
                f"{context}: rank {transfer.peer} sent {_format_header(header)} with tag {tag}, "
                f"but the tensor has {_format_header(expected_header)}"
            )
            raise failures.abort_group(MismatchError(mismatch))  # Or the sender would wait for the timeout.
        return transfer.peer

    def receive_from_peer(transfer: Transfer) -> Tensor:
        receive_header(transfer)
        assert data_work is not None
        data_work.wait()
        return buffer

    if peer is not None:
        return MessageWork(Transfer(peer, context, receive_from_peer), epilogue, tensor, failures)

    # Headers match in the order of the calls, so the data receives must be posted in that order too.
    key, is_posted = (id(gloo), tag), threading.Event()
    is_previous_posted, _last_any_source_receive[key] = _last_any_source_receive.get(key), is_posted

    def receive_from_any_source(transfer: Transfer) -> Tensor:
        try:
            source = receive_header(transfer)
            if is_previous_posted:
                is_previous_posted.wait()
            work = gloo.recv([buffer], source, data_tag)
        finally:
            is_posted.set()
        work.wait()
        return buffer

    transfer = Transfer(None, context, receive_from_any_source)
    transfer.wait_in_background()  # The sender waits until the receive of the data is posted.
    return MessageWork(transfer, epilogue, tensor, failures)


def _validate_message(gloo: Gloo, tensors: list[Tensor], peer: int | None, tag: int) -> Tensor:
    tensor = get_single_element(tensors, "tensor list")
    validate_dense(tensor)
    validate_device(tensor.device)
    if peer is not None and (not 0 <= peer < gloo.size() or peer == gloo.rank()):
        raise ValueError(f"invalid peer rank: {peer}, for rank {gloo.rank()} of {gloo.size()}")
    if tag < 0:
        raise ValueError(f"tag must be nonnegative, but is {tag}")
    return tensor


def _encode_header(buffer: Tensor) -> bytes:
    return _HEADER.pack(buffer.numel(), str(buffer.dtype).encode())


def _format_header(header: bytes | bytearray) -> str:
    count, dtype_name = _HEADER.unpack(header)
    return f"{count} elements of {dtype_name.rstrip(bytes(1)).decode(errors='replace')}"


def _get_data_tag(tag: int, header: bytes) -> int:
    return tag ^ (zlib.crc32(header) & MAX_TAG | 1 << 30)
