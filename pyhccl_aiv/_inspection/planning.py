"""`explain`: runs the communicator's planner without launching."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from .._core import settings
from .._core.devices import parse_device
from .._core.validation import MAX_UINT32, validate_integer, validate_integers
from .._native import launcher as _native
from ..errors import UnsupportedError
from ..launcher import Launch, find_kernel, timeout_us
from ..launcher._calls import round_timeout_seconds
from ..launcher._table import COMMANDS, DEFAULT_RELEASE, parse_collective_name, validate_release
from .call import Call, parse_call_keys, parse_dtype_code

DEFAULT_STEP_US = 4_294_967
"""The step of the kernel timer on Atlas A2 and A3, unless their firmware sets another."""

DataBuffer = Literal["ccl", "data", "input", "scratch"]
_DATA_BUFFERS: tuple[DataBuffer, ...] = ("ccl", "data", "input", "scratch")
_LAST_TAG = 1000


class _Addresses(NamedTuple):
    """The native planner reads these members by name."""

    input: int
    output: int
    data: list[int]
    flags: list[int]
    info: int
    counters: list[int]
    tag: int


@dataclass(frozen=True)
class PlannedLaunch(Launch):
    """A launch that has not been queued. Its addresses are zero until `with_addresses` sets them.

    Attributes:
        data_buffer: What `buffersIn` points to: `"ccl"`, `"data"` (the AIV data buffer), `"input"` (the
            user's input) or `"scratch"`.
        deviation: How and why the launch differs from HCCL's, or None if it is the same.
        timeout_reason: How `timeout_us` was derived from the requested timeout.
    """

    data_buffer: DataBuffer
    deviation: str | None
    timeout_reason: str
    _call: Call = field(repr=False, compare=False)

    @property
    def buffer_size(self) -> int:
        """The bytes that each rank's `data_buffer` must hold."""
        return int(self._read_member("bufferSize"))

    def with_addresses(
        self,
        *,
        input: int,
        output: int,
        data: Sequence[int],
        flags: Sequence[int],
        info: int = 0,
        counters: Sequence[int] = (0, 0, 0),
        tag: int = 1,
    ) -> "PlannedLaunch":
        """Returns the same launch with device addresses, ready for `launcher.launch`.

        Args:
            input: Address of this rank's input.
            output: Address of this rank's output.
            data: Address of each rank's `data_buffer`, as this process maps it.
            flags: Address of each rank's FLAG buffer, as this process maps it.
            info: For a cross-node launch, the address of a device table that holds each rank's data and
                FLAG address alternately.
            counters: Addresses of the head, tail and add-one cells. Zeros disable the op counters.
            tag: The launch's sequence number, from 1 to 1000 and then from 1 again.

        Raises:
            TypeError: If an address is not an integer.
            ValueError: If a sequence has the wrong length, `tag` is out of range, or `info` is missing.
        """
        addresses = _Addresses(
            validate_integer("input", input),
            validate_integer("output", output),
            validate_integers("data", data),
            validate_integers("flags", flags),
            validate_integer("info", info),
            validate_integers("counters", counters),
            validate_integer("tag", tag),
        )
        if not len(addresses.data) == len(addresses.flags) == self._call.size:
            raise ValueError(f"data and flags each need one address for each of {self._call.size} ranks")
        if len(addresses.counters) != 3 or any(addresses.counters) != all(addresses.counters):
            raise ValueError("counters must be three addresses: the head, tail and add-one cells")
        if not 1 <= addresses.tag <= _LAST_TAG:
            raise ValueError(f"tag must be from 1 to {_LAST_TAG}, not {tag}")
        if self.cross_node and not addresses.info:
            raise ValueError(f"{self.kernel} finds its peers through the INFO table, so it needs info")
        return replace(self, args=_native.plan_launch(self._call, addresses)[1])


def explain(
    op: str,
    *,
    dtype: object,
    size: int,
    rank: int = 0,
    device: str = "910B",
    servers: int = 1,
    cores: int = 48,
    buffer_size: int = settings.DEFAULT_BUFFER_SIZE,
    deterministic: bool | int = False,
    graph_mode: bool = False,
    release: str = DEFAULT_RELEASE,
    timeout: float | None = None,
    step_us: int = DEFAULT_STEP_US,
    count: int | None = None,
    reduce_op: str | None = None,
    root: int | None = None,
    counts: Sequence[int] | None = None,
    displs: Sequence[int] | None = None,
    send_counts: Sequence[int] | None = None,
    send_displs: Sequence[int] | None = None,
    recv_counts: Sequence[int] | None = None,
    recv_displs: Sequence[int] | None = None,
    send_count_matrix: Sequence[Sequence[int]] | None = None,
) -> PlannedLaunch:
    """Returns the launch that a call gets as the first of a new communicator. It needs no device.

    Counts and displacements are in elements. Displacements default to the running sums of the counts.

    Args:
        op: The collective, such as `"all_to_all_v"`.
        dtype: The element type: a name, or a NumPy or PyTorch dtype.
        size: Number of ranks.
        rank: The rank whose launch is returned.
        device: `"910B"`, `"910_93"` or a SoC name such as `"Ascend910B3"`.
        servers: Number of servers in the superpod.
        cores: Number of vector cores available to the launch.
        buffer_size: Size of the CCL buffer, in bytes.
        deterministic: Whether reductions use a fixed order. HCCL's strict level, 2, is accepted too.
        graph_mode: Whether to plan for HCCL's graph mode instead of op-base mode.
        release: A CANN release, one of `launcher.RELEASES`.
        timeout: In seconds; 0 is the maximum. The default is `HCCL_EXEC_TIMEOUT`, or 600.
        step_us: Resolution of the device's timer, in microseconds.
        count: Elements of the whole tensor for all_reduce and broadcast, per rank for reduce_scatter and
            all_gather, and per peer for all_to_all.
        reduce_op: `"sum"` (the default), `"max"` or `"min"`, for the reducing collectives.
        root: The source rank of a broadcast; 0 by default.
        counts: For reduce_scatter_v and all_gather_v, of shape [size].
        displs: Displacements for `counts`, of shape [size].
        send_counts: For all_to_all_v, of shape [size].
        send_displs: Displacements for `send_counts`, of shape [size].
        recv_counts: For all_to_all_v, of shape [size].
        recv_displs: Displacements for `recv_counts`, of shape [size].
        send_count_matrix: For all_to_all_vc, of shape [size, size]. Row i holds the counts that rank i sends.

    Returns:
        The kernel, block count, timeout and argument bytes. Every address in them is zero.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is out of range, missing, or does not apply to `op`.
        UnsupportedError: If no single launch supports the call. The message gives the reason.
    """
    op, size = parse_collective_name(op), validate_integer("size", size, 0, MAX_UINT32)
    keys = {
        "count": count,
        "reduce_op": reduce_op,
        "root": root,
        "counts": counts,
        "displs": displs,
        "send_counts": send_counts,
        "send_displs": send_displs,
        "recv_counts": recv_counts,
        "recv_displs": recv_displs,
        "send_count_matrix": send_count_matrix,
    }
    call = Call(
        command=COMMANDS[op],
        dtype=parse_dtype_code(dtype),
        device=parse_device(device).code,
        size=size,
        rank=validate_integer("rank", rank, 0, MAX_UINT32),
        servers=validate_integer("servers", servers, 0, MAX_UINT32),
        cores=validate_integer("cores", cores, 0, MAX_UINT32),
        buffer_size=validate_integer("buffer_size", buffer_size),
        deterministic=validate_integer("deterministic", deterministic, 0, MAX_UINT32, allow_bool=True),
        graph_mode=bool(graph_mode),
        release=validate_release(release),
        **parse_call_keys(op, size, keys),
    )
    try:
        name, args, num_blocks, data_buffer, deviation = _native.plan_launch(call, None)
    except UnsupportedError as error:
        raise UnsupportedError(f"no single launch supports this {op}: {error}", error.code) from None

    kernel = find_kernel(name, release=release)
    if settings.are_op_counters_enabled():
        switches = {"isEnableCounter": 1, "counterMemSize": 4}
        fields = {name: switches.get(name, value) for name, value in kernel.layout.unpack(args).items()}
        args = kernel.layout.pack(fields)
    seconds = round_timeout_seconds(settings.resolve_timeout() if timeout is None else timeout)
    granted_us = timeout_us(seconds, step_us=step_us)
    reason = _describe_timeout(seconds, granted_us, step_us)
    return PlannedLaunch(
        kernel, args, granted_us, num_blocks, _DATA_BUFFERS[data_buffer], deviation, reason, call
    )


def _describe_timeout(seconds: int, granted_us: int, step_us: int) -> str:
    if seconds in (0, settings.MAX_TIMEOUT_SECONDS):
        return "the maximum kernel timeout"
    if granted_us == seconds * 1_000_000:
        return f"{seconds} s, as asked"
    if granted_us == _native.MAX_TIMEOUT_US:
        return f"{seconds} s was reduced to the maximum kernel timeout"
    if granted_us > seconds * 1_000_000:
        return f"{seconds} s was raised to one step of the device's timer"
    step_count = _native.MAX_TIMEOUT_STEPS
    return f"{seconds} s was reduced to {step_count} steps of the device's timer, each {step_us} us"
