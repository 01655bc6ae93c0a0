"""`Communicator`. Its collectives are native methods; this module adds the other members."""

import atexit
import contextlib
import functools
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self, SupportsIndex, cast, overload

from numpy.typing import DTypeLike, NDArray

from .._core.validation import MAX_INT64, validate_integer
from .._native import communicator as _native
from ..errors import HcclError, UnsupportedError
from .arrays import create_operand
from .dtypes import is_torch_dtype, resolve_dtype
from .graph import Graph
from .npu_tensors import NpuOperand
from .options import Options, Placement
from .splitting import Gather, Group, find_group
from .tensors import wrap_as_tensor

if TYPE_CHECKING:
    import torch

type Shape = SupportsIndex | Sequence[SupportsIndex]

_open_communicators: "weakref.WeakSet[Communicator]" = weakref.WeakSet()


class CallRecord(NamedTuple):
    """One entry of `Communicator.history`."""

    number: int
    """Sequence number of the call on its communicator, from 1."""
    operation: str
    """Name of the collective, or `"replay"` or `"split"`."""
    status: str
    """`"running"`, `"done"`, `"refused"` (this rank rejected the arguments) or `"failed"`."""
    dtype: str | None
    """Name of the input's dtype, or None if the call has no input."""
    input_bytes: int
    """Size of the input, in bytes."""
    launches: int
    """Number of kernel launches so far."""
    kernel: str | None
    """Name of the last kernel launched, or None if there was none."""


class Communicator(_native.Collectives):
    """One rank's handle on a group of ranks. `init`, `spawn` and `split` create one.

    As a context manager it closes on exit, and first aborts if an exception leaves the block.

    Attributes:
        rank: Index of this rank, from 0 to `size - 1`.
        size: Number of ranks.
        name: Name used in errors and traces.
        runtime: `"mock"` or `"cann"`.
        device: `"910B"` or `"910_93"`.
        servers: Number of servers that the ranks are on.
    """

    def __init__(self, group: Group, name: str, options: Options, placement: Placement) -> None:
        if placement.device:
            from .. import mock

            # ASCEND_RT_VISIBLE_DEVICES refers to the machine's NPUs, which a job on the mock does not use.
            mock.imitate(placement.device, server=placement.server, all_visible=True)
        settings = options.settings
        core = _native.Core(
            group.control_block,
            home=options.chosen_runtime.home,
            device_index=placement.device_index,
            name=name,
            rank=group.rank,
            size=group.size,
            host_ranks=group.host_ranks,
            timeout=settings.timeout,
            buffer_size=settings.buffer_size,
            deterministic=settings.deterministic,
            op_counters=settings.op_counters,
            gather_across_hosts=group.gather_across_hosts,
        )
        super().__init__(core)
        self._core = core
        self._options = options
        self._placement = placement
        # Without the gather function, which would keep the parent communicator or the rendezvous alive.
        self._group = Group(group.control_block, group.rank, group.size, group.host_ranks, None)
        self._split_count = 0
        self.rank = group.rank
        self.size = group.size
        self.name = name
        self.runtime: str = options.chosen_runtime.name
        self.device, self.servers = core.get_topology()
        _open_communicators.add(self)

    @property
    def closed(self) -> bool:
        """Whether `close` has been called, or this process is a forked child of the rank."""
        return self._core.get_state()[0]

    @property
    def broken(self) -> bool:
        """Whether a failure makes every later call raise."""
        return self._core.get_state()[1]

    @property
    def failure_origin(self) -> int | None:
        """The rank that caused the failure or first detected the mismatch or timeout; None if not broken."""
        return self._core.get_state()[2]

    @overload
    def empty(self, shape: Shape, dtype: DTypeLike = float) -> NDArray[Any]: ...
    @overload
    def empty(self, shape: Shape, dtype: "torch.dtype") -> "torch.Tensor": ...
    def empty(self, shape: Shape, dtype: Any = float) -> Any:
        """Allocates an uninitialized host array that peers can read and write with one copy.

        This is not a collective. The array stays valid for as long as it is referenced, also after `close`.

        Args:
            shape: A length, or a sequence of lengths.
            dtype: A NumPy dtype in native byte order, a name such as `"bf16"`, or a PyTorch dtype.

        Returns:
            A contiguous CPU tensor if `dtype` is a PyTorch dtype, and otherwise a NumPy array.

        Raises:
            TypeError: If `dtype` is unknown, byte-swapped or holds Python objects.
            ValueError: If a length is negative.
            OutOfMemoryError: If the runtime cannot allocate the memory.
        """
        array = self._core.allocate_array(shape, resolve_dtype(dtype))
        return wrap_as_tensor(array, dtype) if is_torch_dtype(dtype) else array

    def empty_like[Array](self, x: Array) -> Array:
        """Allocates an array as `empty` does, with the shape and dtype of `x`.

        Args:
            x: Any array that a collective accepts.

        Returns:
            A contiguous tensor on the same device if `x` is a tensor, and otherwise a NumPy array.

        Raises:
            TypeError: If a collective would not accept `x`.
            OutOfMemoryError: If the runtime cannot allocate the memory.
        """
        operand = create_operand(x, "x", False)
        if isinstance(operand, NpuOperand):
            return cast("Array", operand.create_result(operand.shape, False).tensor)
        return cast("Array", operand.wrap_result(self.empty(operand.buffer.shape, operand.buffer.dtype)))

    def split(self, color: SupportsIndex | None, key: SupportsIndex = 0) -> "Communicator | None":
        """Partitions the ranks into new communicators. Every rank must call it.

        A new communicator inherits the options, has its own buffers and may outlive this one.

        Args:
            color: Ranks that pass the same 64-bit integer or bool form a group. None joins no group.
            key: Orders the ranks of a group. Ties keep the order of this communicator.

        Returns:
            The communicator of this rank's group, or None if `color` is None.

        Raises:
            TypeError: If `color` or `key` is not an integer.
            ValueError: If `color` or `key` does not fit 64 bits.
            UnsupportedError: If this thread is capturing a graph.
        """
        try:
            if self._core.is_capturing():
                raise UnsupportedError("a graph cannot capture split")
            group_color = None if color is None else _validate_int64("color", color)
            group_key = 0 if color is None else _validate_int64("key", key)
        except (TypeError, ValueError, UnsupportedError) as error:
            self._reject_call("split", error)
            raise
        self._split_count += 1
        with find_group(self, self.abort, self._group, group_color, group_key) as group:
            if group is None:
                return None
            name = f"{self.name}/{self._split_count}:{group_color}"
            return Communicator(group, name, self._options, self._placement)

    @contextlib.contextmanager
    def capture(self) -> Iterator[Graph]:
        """Records this thread's calls in a `with` block, without running them. Every rank must call it.

        Other threads' calls on this communicator wait until the block ends.

        Yields:
            The graph, which can be replayed once the block has ended.

        Raises:
            UnsupportedError: If this thread is already capturing.
        """
        captured = self._core.begin_capture()
        try:
            yield Graph(self, self._core, captured)
        except BaseException:
            with contextlib.suppress(HcclError):
                self._core.end_capture(keep=False)
            raise
        self._core.end_capture(keep=True)

    def history(self) -> list[CallRecord]:
        """Returns this rank's last 64 calls, oldest first."""
        return [CallRecord(*call) for call in self._core.get_history()]

    def abort(self, reason: str) -> None:
        """Breaks the communicator, without waiting. Any thread may call it.

        Args:
            reason: Quoted in the `PeerLostError` of every peer's call that still needs this rank.
        """
        self._core.abort(_replace_surrogates(reason))

    def close(self) -> None:
        """Completes this rank's asynchronous calls, and frees the buffers. A second call does nothing."""
        self._close(at_exit=False)

    @functools.cached_property
    def _flat(self) -> _native.Collectives:
        """The collectives on arrays taken as 1-D, with counts in elements, outside autograd."""
        return _native.Collectives(self._core, True)

    def _set_timeout(self, seconds: float) -> None:
        """Changes the timeout of this rank's waits. Peers do not take part."""
        self._core.set_timeout(seconds)

    def _reject_call(self, operation: str, error: BaseException) -> None:
        """Consumes one sequence number: peers that make the call get a `MismatchError` quoting `error`.

        It does not wait for the peers, and the caller then raises `error`. If every rank rejects the call,
        the communicator stays usable.
        """
        with contextlib.suppress(HcclError):  # A closed or inherited communicator has no peers to inform.
            self._core.reject_call(operation, _replace_surrogates(str(error) or type(error).__name__))

    def _close(self, *, at_exit: bool) -> None:
        if len(self._group.host_ranks) < self.size and not (self.closed or self.broken):
            with contextlib.suppress(HcclError):
                self.barrier()  # Ranks on other hosts cannot be monitored, and may still read our buffers.
        self._core.close(at_exit)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None and not isinstance(error, SystemExit):
            self.abort(f"{type(error).__name__}: {error}")
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_core"):
            self._core.close(True)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Communicator belongs to its rank's process, and cannot be pickled or copied")

    def __repr__(self) -> str:
        state = ", closed" if self.closed else ", broken" if self.broken else ""
        hardware = f"{self.runtime} {self.device}"
        return f"<Communicator {self.name!r}: rank {self.rank} of {self.size}, {hardware}{state}>"


def connect(
    control_block: _native.ControlBlock,
    rank: int,
    size: int,
    options: Options,
    *,
    name: str = "world",
    host_ranks: Sequence[int] | None = None,
    gather_across_hosts: Gather | None = None,
    local_rank: int | None = None,
) -> Communicator:
    """Creates a communicator. It returns when every rank has connected.

    Args:
        control_block: This rank's slot in the host's control block. The communicator takes ownership.
        rank: Index of this rank.
        size: Number of ranks.
        options: The user's options.
        name: Name used in errors and traces.
        host_ranks: The ranks on this host, in slot order. By default all ranks.
        gather_across_hosts: An all-gather over all ranks. Required exactly if some are on other hosts.
        local_rank: Selects the NPU. By default the index of `rank` in `host_ranks`.
    """
    host_ranks = list(range(size) if host_ranks is None else host_ranks)
    group = Group(control_block, rank, size, host_ranks, gather_across_hosts)
    local_rank = host_ranks.index(rank) if local_rank is None else local_rank
    return Communicator(group, name, options, options.get_placement(rank, size, local_rank))


@atexit.register
def close_all(runtime: str | None = None) -> None:
    """Closes this process's communicators, and first aborts them if it exits with an uncaught exception.

    If `runtime` is given, the communicators on the other runtime stay open.
    """
    uncaught = getattr(sys, "last_exc", None)
    for comm in [comm for comm in _open_communicators if runtime in (None, comm.runtime)]:
        if uncaught is not None:
            comm.abort(f"{type(uncaught).__name__}: {uncaught}")
        comm._close(at_exit=True)


def _validate_int64(name: str, value: SupportsIndex) -> int:
    return validate_integer(name, value, -MAX_INT64 - 1, MAX_INT64, allow_bool=True)


def _replace_surrogates(text: str) -> str:
    """The extension takes only strings that encode as UTF-8."""
    return text.encode(errors="replace").decode()
