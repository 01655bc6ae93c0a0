from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, SupportsIndex, overload

import numpy as np
from numpy.typing import NDArray

class _ArrayOfCounts(Protocol):
    def tolist(self) -> Any: ...

type _Counts = Sequence[SupportsIndex] | _ArrayOfCounts

HANDSHAKE_ROUNDS: int

class ControlBlock:
    def __init__(self, fd: int, index: int, count: int) -> None: ...
    def close(self) -> None: ...

class Graph: ...

class Core:
    def __init__(
        self,
        control_block: ControlBlock,
        *,
        home: str,
        device_index: int,
        name: str,
        rank: int,
        size: int,
        host_ranks: Sequence[int],
        timeout: float,
        buffer_size: int,
        deterministic: bool,
        op_counters: bool,
        gather_across_hosts: Callable[[bytes], list[bytes]] | None,
    ) -> None: ...
    def get_topology(self) -> tuple[str, int]: ...
    def get_state(self) -> tuple[bool, bool, int | None]: ...
    def get_history(self) -> list[tuple[int, str, str, str | None, int, int, str | None]]: ...
    def allocate_array(self, shape: object, dtype: np.dtype[Any], /) -> NDArray[Any]: ...
    def reject_call(self, operation: str, reason: str) -> None: ...
    def is_capturing(self) -> bool: ...
    def begin_capture(self) -> Graph: ...
    def end_capture(self, *, keep: bool) -> None: ...
    def replay(self, graph: Graph, /) -> None: ...
    def set_timeout(self, seconds: float, /) -> None: ...
    def abort(self, reason: str, /) -> None: ...
    def close(self, at_exit: bool, /) -> None: ...

class Work[Result]:
    def wait(self) -> Result: ...
    def is_completed(self) -> bool: ...

class Collectives:
    def __init__(self, core: Core, is_flat: bool = False, /) -> None: ...
    def _gather_for_split[Array](self, x: Array, /) -> Array: ...
    @overload
    def all_to_all_v[Array](
        self,
        x: Array,
        send_counts: _Counts,
        recv_counts: _Counts | None = None,
        *,
        out: Array | None = None,
        send_displs: _Counts | None = None,
        recv_displs: _Counts | None = None,
        async_op: Literal[False] = False,
    ) -> Array: ...
    @overload
    def all_to_all_v[Array](
        self,
        x: Array,
        send_counts: _Counts,
        recv_counts: _Counts | None = None,
        *,
        out: Array | None = None,
        send_displs: _Counts | None = None,
        recv_displs: _Counts | None = None,
        async_op: Literal[True],
    ) -> Work[Array]: ...
    @overload
    def all_to_all_vc[Array](
        self,
        x: Array,
        count_matrix: Sequence[_Counts] | _ArrayOfCounts,
        *,
        out: Array | None = None,
        async_op: Literal[False] = False,
    ) -> Array: ...
    @overload
    def all_to_all_vc[Array](
        self,
        x: Array,
        count_matrix: Sequence[_Counts] | _ArrayOfCounts,
        *,
        out: Array | None = None,
        async_op: Literal[True],
    ) -> Work[Array]: ...
    @overload
    def all_to_all[Array](
        self, x: Array, *, out: Array | None = None, async_op: Literal[False] = False
    ) -> Array: ...
    @overload
    def all_to_all[Array](
        self, x: Array, *, out: Array | None = None, async_op: Literal[True]
    ) -> Work[Array]: ...
    @overload
    def all_reduce[Array](
        self, x: Array, op: str = "sum", *, out: Array | None = None, async_op: Literal[False] = False
    ) -> Array: ...
    @overload
    def all_reduce[Array](
        self, x: Array, op: str = "sum", *, out: Array | None = None, async_op: Literal[True]
    ) -> Work[Array]: ...
    @overload
    def reduce_scatter[Array](
        self, x: Array, op: str = "sum", *, out: Array | None = None, async_op: Literal[False] = False
    ) -> Array: ...
    @overload
    def reduce_scatter[Array](
        self, x: Array, op: str = "sum", *, out: Array | None = None, async_op: Literal[True]
    ) -> Work[Array]: ...
    @overload
    def reduce_scatter_v[Array](
        self,
        x: Array,
        counts: _Counts,
        op: str = "sum",
        *,
        out: Array | None = None,
        async_op: Literal[False] = False,
    ) -> Array: ...
    @overload
    def reduce_scatter_v[Array](
        self, x: Array, counts: _Counts, op: str = "sum", *, out: Array | None = None, async_op: Literal[True]
    ) -> Work[Array]: ...
    @overload
    def all_gather[Array](
        self, x: Array, *, out: Array | None = None, async_op: Literal[False] = False
    ) -> Array: ...
    @overload
    def all_gather[Array](
        self, x: Array, *, out: Array | None = None, async_op: Literal[True]
    ) -> Work[Array]: ...
    @overload
    def all_gather_v[Array](
        self,
        x: Array,
        counts: _Counts | None = None,
        *,
        out: Array | None = None,
        async_op: Literal[False] = False,
    ) -> Array: ...
    @overload
    def all_gather_v[Array](
        self, x: Array, counts: _Counts | None = None, *, out: Array | None = None, async_op: Literal[True]
    ) -> Work[Array]: ...
    @overload
    def broadcast[Array](
        self, x: Array, root: SupportsIndex = 0, *, async_op: Literal[False] = False
    ) -> Array: ...
    @overload
    def broadcast[Array](
        self, x: Array, root: SupportsIndex = 0, *, async_op: Literal[True]
    ) -> Work[Array]: ...
    @overload
    def barrier(self, *, async_op: Literal[False] = False) -> None: ...
    @overload
    def barrier(self, *, async_op: Literal[True]) -> Work[None]: ...
    @overload
    def exchange_counts(
        self, send_counts: _Counts, *, async_op: Literal[False] = False
    ) -> NDArray[np.int64]: ...
    @overload
    def exchange_counts(
        self, send_counts: _Counts, *, async_op: Literal[True]
    ) -> Work[NDArray[np.int64]]: ...

def get_default() -> Collectives | None: ...
def set_default(communicator: Collectives | None, /) -> None: ...
def observe_calls(
    observer: Callable[[str, str, Callable[[], object], dict[str, Any]], object], /
) -> None: ...
def register_callbacks(
    *,
    create_operand: Callable[[Any, str, bool], object],
    describe_dtype: Callable[[np.dtype[Any]], object],
    find_dlpack_dtype: Callable[[int, int], object],
    find_exchange_api: Callable[[type], object],
    get_autograd_api: Callable[[], object],
    is_npu_capturing: Callable[[], bool],
    may_overlap: Callable[[Any, Any], bool],
    prepare_gradient: Callable[..., object],
    reduce_arrays: Callable[[NDArray[Any], list[NDArray[Any]], str, list[tuple[int, int]]], None],
) -> None: ...
def view_dlpack(capsule: object, /) -> NDArray[Any]: ...
def create_memory_file(name: str, /) -> int:
    """Returns the descriptor of a new memfd that is closed on exec and private to this user."""

def trim_cache() -> int: ...

# The package's functions are the methods of the default communicator.
_default: Collectives
all_to_all_v = _default.all_to_all_v
all_to_all_vc = _default.all_to_all_vc
all_to_all = _default.all_to_all
all_reduce = _default.all_reduce
reduce_scatter = _default.reduce_scatter
reduce_scatter_v = _default.reduce_scatter_v
all_gather = _default.all_gather
all_gather_v = _default.all_gather_v
broadcast = _default.broadcast
barrier = _default.barrier
exchange_counts = _default.exchange_counts
