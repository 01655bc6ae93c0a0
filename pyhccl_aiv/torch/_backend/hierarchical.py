"""A `Transport` for ranks on several hosts: kernels inside each host, and Gloo between the hosts."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._communicator import Communicator
from ..._core import call_descriptor
from ..._core.call_descriptor import CallDescriptor, describe_call
from ...errors import HcclError, MismatchError, PeerLostError
from .buffers import CPU, view_as_bytes
from .gloo import Gloo, all_gather_bytes, all_gather_integer, close_connections, convert_gloo_error
from .reductions import KERNEL_OPS, reduce_rows
from .worker import Worker

_GLOO_DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int8, torch.uint8),
}
# For a smaller shard, the fixed cost of a Gloo call (about 0.1 ms) exceeds the time of the transfer.
_MIN_SHARD_BYTES = 512 << 10


class _Call(NamedTuple):
    """What the ranks compare before any data moves, as Gloo returns wrong data if their calls differ."""

    descriptor: CallDescriptor
    send_counts: Sequence[int] = ()
    recv_counts: Sequence[int] = ()


@dataclass(frozen=True)
class _PendingFuture:
    future: Future[Any]

    def wait(self) -> Any:
        return self.future.result()

    def is_completed(self) -> bool:
        return self.future.done()


class HierarchicalTransport:
    """Reductions, broadcasts and all-gathers run in stages, so that data crosses the network once for each
    host. The other collectives run on Gloo alone. The planner has validated all arguments.

    Args:
        flat_group: A Gloo group of all ranks.
        hosts: The ranks of each host, in the order of their local ranks.
        local: The communicator of this host.
        cross_host_group: A Gloo group of the ranks that have this local rank, one on each host. None if the
            smallest host has no such rank.
    """

    def __init__(
        self, flat_group: Gloo, hosts: list[list[int]], local: Communicator, cross_host_group: Gloo | None
    ) -> None:
        self._rank: int = flat_group.rank()
        self._size: int = flat_group.size()
        self._flat_group = flat_group
        self._hosts = hosts
        self._local = local
        self._cross_host_group: Gloo = cross_host_group
        self._cross_host_group_count = width = min(map(len, hosts))
        self._is_grid = all(
            ranks == list(range(host * width, (host + 1) * width)) for host, ranks in enumerate(hosts)
        )
        self._worker = Worker()
        self._last_future: Future[Any] = Future()
        self._last_future.set_result(None)
        self._failure: HcclError | None = None

    def all_reduce(self, x: Tensor, op: str, *, out: Tensor, async_op: bool) -> Any:
        call = _Call(describe_call("all_reduce", dtype=x.dtype, count=len(x), op=op))
        return self._submit(call, lambda: self._run_reduction(x, op, out, 0), async_op)

    def reduce_scatter(self, x: Tensor, op: str, *, out: Tensor, async_op: bool) -> Any:
        return self.reduce_scatter_v(x, [len(out)] * self._size, op, out=out, async_op=async_op)

    def reduce_scatter_v(
        self, x: Tensor, counts: Sequence[int], op: str, *, out: Tensor, async_op: bool
    ) -> Any:
        call = _Call(describe_call("reduce_scatter_v", dtype=x.dtype, counts=tuple(counts), op=op))
        return self._submit(
            call, lambda: self._run_reduction(x, op, out, sum(counts[: self._rank])), async_op
        )

    def broadcast(self, x: Tensor, root: int, *, async_op: bool) -> Any:
        call = _Call(describe_call("broadcast", dtype=x.dtype, count=len(x), root=root))
        return self._submit(call, lambda: self._run_broadcast(x, root), async_op)

    def all_gather(self, x: Tensor, *, out: Tensor, async_op: bool) -> Any:
        return self.all_gather_v(x, [len(x)] * self._size, out=out, async_op=async_op)

    def all_gather_v(
        self, x: Tensor, counts: Sequence[int] | None, *, out: Tensor | None = None, async_op: bool
    ) -> Any:
        call = _Call(describe_call("all_gather_v", dtype=x.dtype, counts=counts and tuple(counts)))
        return self._submit(call, lambda: self._run_all_gather(x, counts, out), async_op)

    def all_to_all_v(
        self,
        x: Tensor,
        send_counts: Sequence[int],
        recv_counts: Sequence[int],
        *,
        out: Tensor,
        async_op: bool,
    ) -> Any:
        call = _Call(describe_call("all_to_all_v", dtype=x.dtype), send_counts, recv_counts)
        return self._submit(call, lambda: self._run_all_to_all(x, send_counts, recv_counts, out), async_op)

    def barrier(self, *, async_op: bool) -> Any:
        return self._submit(_Call(describe_call("barrier")), lambda: None, async_op)

    def reject_call(self, operation: str, error: BaseException) -> None:
        self._submit(_Call(call_descriptor.describe_rejection(f"{operation}: {error}")), lambda: None, True)

    def set_timeout(self, timeout: timedelta) -> None:
        for gloo in self._get_gloo_groups():
            gloo.set_timeout(timeout)

    def abort(self, reason: str) -> None:
        self._fail(PeerLostError(f"rank {self._rank} of {self._size} aborted: {reason}"))

    def close(self) -> None:
        self._worker.join()
        self._failure = self._failure or HcclError("the process group has been destroyed")
        self._flat_group = self._cross_host_group = None

    def _submit(self, call: _Call, run_stages: Callable[[], object], async_op: bool) -> Any:
        """Runs the call after the earlier ones, since they share the connections."""
        if not async_op and self._last_future.done():
            return self._run_call(call, run_stages)
        future = self._last_future = Future[Any]()

        def run_job() -> None:
            try:
                future.set_result(self._run_call(call, run_stages))
            except Exception as error:
                future.set_exception(error)

        self._worker.submit(run_job)
        return _PendingFuture(future) if async_op else future.result()

    def _run_call(self, call: _Call, run_stages: Callable[[], object]) -> object:
        if self._failure:
            raise type(self._failure)(f"an earlier call failed: {self._failure}")
        with self._propagate_failure(), torch.inference_mode():
            if self._do_calls_match(call):
                return run_stages()
            mismatch = self._find_mismatch(call)
        # Every rank finds the mismatch. Closing the connections would hide it from a slower rank.
        self._failure = MismatchError(f"rank {self._rank} of {self._size}: {mismatch}")
        raise self._failure

    def _do_calls_match(self, call: _Call) -> bool:
        checksum = call_descriptor.compute_checksum(
            call.descriptor, self._rank, self._size, call.send_counts, call.recv_counts
        )
        total = self._local.all_reduce(np.array([checksum]))
        if self._local.rank == 0:
            total[0] = sum(all_gather_integer(self._cross_host_group, int(total[0])))
        return call_descriptor.checksums_match(int(self._local.broadcast(total, 0)[0]))

    def _find_mismatch(self, call: _Call) -> str | None:
        descriptors = all_gather_bytes(self._flat_group, call.descriptor.to_bytes())
        counts = all_gather_bytes(self._flat_group, json.dumps([call.send_counts, call.recv_counts]).encode())
        send_counts, recv_counts = zip(*map(json.loads, counts), strict=True)
        return call_descriptor.find_mismatch(descriptors) or call_descriptor.find_count_mismatch(
            send_counts, recv_counts, unit="elements"
        )

    def _run_broadcast(self, x: Tensor, root: int) -> Tensor:
        root_host = next(host for host, ranks in enumerate(self._hosts) if root in ranks)
        local_root, is_root_host = self._hosts[root_host].index(root), self._rank in self._hosts[root_host]
        local_relay = local_root % self._cross_host_group_count
        if is_root_host:
            self._local.broadcast(x, local_root)
        if self._local.rank == local_relay:
            self._cross_host_group.broadcast(_view_for_gloo(x), root_host).wait()
        if not is_root_host:
            self._local.broadcast(x, local_relay)
        return x

    def _run_all_gather(self, x: Tensor, counts: Sequence[int] | None, out: Tensor | None) -> Tensor:
        counts = counts or all_gather_integer(self._flat_group, len(x))
        out = x.new_empty(sum(counts)) if out is None else out
        if len(set(counts)) > 1 or not len(x):
            return self._run_all_to_all(x.repeat(self._size), [len(x)] * self._size, counts, out)
        if not self._is_grid:
            self._flat_group.all_gather_single(_view_for_gloo(out), _view_for_gloo(x)).wait()
            return out
        for row, host_output in zip(self._gather_across_hosts(x), out.chunk(len(self._hosts)), strict=True):
            self._local.all_gather(row, out=host_output)
        return out

    def _run_all_to_all(
        self, x: Tensor, send_counts: Sequence[int], recv_counts: Sequence[int], out: Tensor
    ) -> Tensor:
        if -x.nbytes < x.data_ptr() - out.data_ptr() < out.nbytes:
            x = x.clone()
        source = _view_for_gloo(x)
        scale = x.itemsize // source.itemsize
        split_sizes = [[count * scale for count in counts] for counts in (recv_counts, send_counts)]
        self._flat_group.alltoall_base(_view_for_gloo(out), source, *split_sizes).wait()
        return out

    def _run_reduction(self, x: Tensor, op: str, out: Tensor, start: int) -> Tensor:
        """Reduces `x`, and writes the elements from index `start` on to `out`."""
        if op == "avg" and not (x.is_floating_point() or x.is_complex()):
            return out.copy_(self._average_integers(x)[start : start + len(out)])
        local = self._local
        shard_count = max(1, min(self._cross_host_group_count, x.nbytes // _MIN_SHARD_BYTES))
        counts = [(len(x) + rank) // shard_count if rank < shard_count else 0 for rank in range(local.size)]
        stage_op = "sum" if op == "avg" else op
        shard = local.reduce_scatter_v(x, counts, stage_op)
        if len(shard):
            shard = self._reduce_across_hosts(shard, stage_op)
        if op == "avg":  # PyTorch cannot divide the 8-bit floating-point types.
            shard = shard.div_(self._size) if shard.itemsize > 1 else (shard.float() / self._size).to(x.dtype)
        if len(out) == len(x):
            return local.all_gather_v(shard, counts, out=out)
        return out.copy_(local.all_gather_v(shard, counts)[start : start + len(out)])

    def _average_integers(self, x: Tensor) -> Tensor:
        """Returns the exact mean, rounded down. Quotients and remainders are summed, as `x` may overflow."""
        wide_dtype = np.uint64 if x.dtype == torch.uint64 else np.int64
        values = x.clone().numpy().astype(wide_dtype)  # `numpy()` makes a storage non-resizable.
        parts = np.concatenate(np.divmod(values, wide_dtype(self._size)))
        sums = torch.from_numpy(parts.view(np.int64))
        self._run_reduction(sums, "sum", sums, 0)
        return torch.from_numpy(parts[: len(x)] + parts[len(x) :] // wide_dtype(self._size))

    def _reduce_across_hosts(self, shard: Tensor, op: str) -> Tensor:
        # Gloo's maximum and minimum drop a NaN or keep it, depending on the order of the operands.
        if shard.dtype not in _GLOO_DTYPES or (op in ("max", "min") and shard.is_floating_point()):
            return reduce_rows(self._gather_across_hosts(shard), op)
        self._cross_host_group.allreduce([shard], KERNEL_OPS[op]).wait()
        return shard

    def _gather_across_hosts(self, x: Tensor) -> Tensor:
        """Returns a row for each host."""
        rows = torch.empty(len(self._hosts) * len(x), dtype=x.dtype, device=CPU)
        self._cross_host_group.all_gather_single(_view_for_gloo(rows), _view_for_gloo(x)).wait()
        return rows.view(len(self._hosts), -1)

    @contextlib.contextmanager
    def _propagate_failure(self) -> Iterator[None]:
        """Passes a failure on to all peers, most of which are not waiting for the rank that caused it."""
        prefix = f"rank {self._rank} of {self._size}"
        try:
            yield
        except HcclError as error:
            message = f"{prefix}: inside this host, whose ranks are numbered from 0: {error}"
            raise self._fail(type(error)(message)) from error
        except RuntimeError as error:
            raise self._fail(convert_gloo_error(error, f"{prefix}: between hosts")) from error
        except BaseException as error:
            self.abort(f"{type(error).__name__}: {error}")
            raise

    def _fail(self, failure: HcclError) -> HcclError:
        """Returns the first failure, since it causes the later ones."""
        if self._failure is None:
            self._failure = failure
            self._local.abort(str(failure))
            for gloo in self._get_gloo_groups():
                close_connections(gloo)
        return self._failure

    def _get_gloo_groups(self) -> list[Gloo]:
        return [gloo for gloo in (self._cross_host_group, self._flat_group) if gloo is not None]


def _view_for_gloo(buffer: Tensor) -> Tensor:
    return buffer if buffer.dtype in _GLOO_DTYPES else view_as_bytes(buffer)
