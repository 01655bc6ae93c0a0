"""`torch.npu.NPUGraph` and `torch.npu.graph`, on ACL's stream capture."""

import contextlib
import functools
from collections.abc import Iterator

from . import memory, streams

_CAPTURE_MODES = ("global", "thread_local", "relaxed")

# By graph handle: the pinned buffers and host functions that its replays use.
_retained: dict[int, list[object]] = {}


def retain_for_tasks(stream: streams.Stream, resource: object) -> None:
    """Keeps `resource` alive while the tasks queued on `stream` so far can still run."""
    if graph := stream.get_capture():
        _retained.setdefault(graph, []).append(resource)
    else:
        stream.retained.append(resource)


class NPUGraph:
    def __init__(self) -> None:
        self._stream: streams.Stream | None = None
        self._handle = 0

    def capture_begin(self, pool: object = None, capture_error_mode: str = "global") -> None:
        """Each graph has its own memory pool, so `pool` has no effect."""
        stream = streams.get_current_stream()
        if self._handle:
            raise RuntimeError("this NPUGraph has already captured a graph: create a new one")
        if stream.stream_id == 0:
            raise RuntimeError("NPU graphs must be captured on a non-default stream")
        if capture_error_mode not in _CAPTURE_MODES:
            raise ValueError(
                f"capture_error_mode must be one of {_CAPTURE_MODES}, not {capture_error_mode!r}"
            )
        stream.owner.call("aclmdlRICaptureBegin", stream.npu_stream, _CAPTURE_MODES.index(capture_error_mode))
        self._stream = stream

    def capture_end(self) -> None:
        stream = streams.get_current_stream()
        if stream is not self._stream:
            raise RuntimeError("a capture must end on the stream on which it began")
        try:
            stream.owner.drain()
        finally:
            self._handle = stream.owner.get_output("aclmdlRICaptureEnd", stream.handle, position=1)

    def replay(self) -> None:
        if not (self._handle and self._stream):
            raise RuntimeError("NPUGraph.replay() needs a successful capture")
        owner = self._stream.owner
        stream = streams.get_current_stream(owner.index)
        owner.drain()
        owner.call("aclmdlRIExecuteAsync", self._handle, stream.handle)
        stream.retained.append(self)

    def pool(self) -> int:
        return self._handle

    def reset(self) -> None:
        handle, self._handle = self._handle, 0
        if handle and self._stream:
            owner = self._stream.owner
            owner.enqueue_call("aclmdlRIDestroy", handle)
            owner.enqueue(functools.partial(_retained.pop, handle, None))
            memory.release_graph_pool(handle)

    def __del__(self) -> None:
        self.reset()


@functools.cache
def _get_default_capture_stream() -> streams.Stream:
    return streams.Stream()


@contextlib.contextmanager
def capture_graph(
    npu_graph: NPUGraph,
    pool: object = None,
    stream: streams.Stream | None = None,
    auto_dispatch_capture: bool = False,
    capture_error_mode: str = "global",
) -> Iterator[None]:
    """`torch.npu.graph`. As in torch_npu, it first synchronizes and empties the allocator's cache."""
    stream = stream or _get_default_capture_stream()
    memory.empty_cache()
    with streams.use_stream(stream):
        npu_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            npu_graph.capture_end()
