"""c10d's `Backend` interface."""

import atexit
import os
import sys
import warnings
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._communicator import Communicator
from ..._job.waiting import format_ranks
from ...errors import HcclError
from .._compat import c10d
from .bootstrap import connect_ranks
from .buffers import CPU, list_tensors
from .failures import FailureState
from .messages import receive_message, send_message
from .npu_streams import StreamOrder, get_completion_stream, is_capturing
from .planner import Plan, Planner, Tensors
from .reductions import KERNEL_OP_NAMES
from .transport import Step, get_transport
from .validation import convert_argument_error, validate_device
from .work import FailedCall, PendingStep, Work, WorkTracker

BACKEND_NAME = "aiv"

# What a blocking call returns. With None, the flight recorder would report the call as still running.
_COMPLETED_WORK = c10d.create_completed_work()
_DEFAULT_OPTIONS = dist.BarrierOptions()  # Asynchronous and without a timeout, as all options start.

_open_backends: weakref.WeakSet["AivBackend"] = weakref.WeakSet()
os.register_at_fork(after_in_child=_open_backends.clear)


def _define_collective(plan: Callable[..., Plan]) -> Callable[..., dist.Work]:
    def run_collective(self: "AivBackend", *arguments: Any) -> dist.Work:
        return self._run_collective(plan, *arguments)

    return run_collective


@c10d.exclude_from_compilation
class AivBackend(c10d.Backend):
    """One rank's backend of a process group.

    The five common collectives have a fast path for blocking calls on CPU tensors inside one host. It makes
    the same call of the communicator as the planner would, and leaves the validation to it.
    """

    supports_splitting = True
    supports_abort_hooks = True

    def __init__(self, store: dist.Store, rank: int, size: int, options: c10d.BackendOptions) -> None:
        super().__init__(rank, size)
        global_ranks, timeout = options.global_ranks_in_group, c10d.get_timeout(options)
        name = f"process group of global {format_ranks(global_ranks)}" if global_ranks else "world"
        self._connections = connections = connect_ranks(store, rank, size, timeout, name)
        self._options = options
        self._size = size
        self.communicator: Communicator | None = None if connections.hierarchical else connections.local
        self._fast_path: Any = self.communicator and get_transport(self.communicator)
        self._planner = Planner(connections.hierarchical or get_transport(connections.local), rank, size, CPU)
        self._npu_planner = self._planner
        self._npu_device: torch.device | None = None
        self._failures = FailureState(timeout, connections.abort)
        self._tracker = WorkTracker()
        self._coalesced_works: list[Work] | None = None
        _open_backends.add(self)

    # Collectives

    def allreduce(self, tensors: Tensors, options: Any) -> dist.Work:
        if self._fast_path and not options.asyncOp and len(tensors) == 1:
            x, op = tensors[0], KERNEL_OP_NAMES.get(hash(options.reduceOp))
            if op and x.is_cpu and not x.is_sparse:
                self.call_count += 1
                try:
                    self._fast_path.all_reduce(x, op, out=x)
                except Exception as error:
                    raise self._convert_error(error) from None
                return _COMPLETED_WORK
        return self._run_collective(Planner.plan_all_reduce, tensors, options)

    def broadcast(self, tensors: Tensors, options: Any) -> dist.Work:
        if self._fast_path and not options.asyncOp and len(tensors) == 1 and tensors[0].is_cpu:
            root = options.rootRank
            if 0 <= root < self._size and options.rootTensor == 0:
                self.call_count += 1
                try:
                    self._fast_path.broadcast(tensors[0], root)
                except Exception as error:
                    raise self._convert_error(error) from None
                return _COMPLETED_WORK
        return self._run_collective(Planner.plan_broadcast, tensors, options)

    def all_gather_single(self, output: Tensor, input: Tensor, options: Any) -> dist.Work:
        if self._fast_path and not options.asyncOp and input.is_cpu:
            self.call_count += 1
            try:
                self._fast_path.all_gather(input, out=output)
            except Exception as error:
                raise self._convert_error(error) from None
            return _COMPLETED_WORK
        return self._run_collective(Planner.plan_all_gather_single, output, input, options)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, options: Any) -> dist.Work:
        if self._fast_path and not options.asyncOp and input.is_cpu:
            op = KERNEL_OP_NAMES.get(hash(options.reduceOp))
            if op:
                self.call_count += 1
                try:
                    self._fast_path.reduce_scatter(input, op, out=output)
                except Exception as error:
                    raise self._convert_error(error) from None
                return _COMPLETED_WORK
        return self._run_collective(Planner.plan_reduce_scatter_single, output, input, options)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int], options: Any
    ) -> dist.Work:
        if self._fast_path and not (options.asyncOp or output_sizes or input_sizes) and input.is_cpu:
            size, shape = self._size, input.shape
            if shape and shape[0] % size == 0 and shape == output.shape:
                self.call_count += 1
                counts = [shape.numel() // size] * size
                try:
                    self._fast_path.all_to_all_v(input, counts, counts, out=output)
                except Exception as error:
                    raise self._convert_error(error) from None
                return _COMPLETED_WORK
        arguments = output, input, output_sizes, input_sizes, options
        return self._run_collective(Planner.plan_all_to_all_single, *arguments)

    def allgather(
        self, outputs: list[Tensors], inputs: Tensors, options: Any = _DEFAULT_OPTIONS
    ) -> dist.Work:
        # torch_npu's `gather` calls this method directly, without options.
        return self._run_collective(Planner.plan_all_gather, outputs, inputs, options)

    allreduce_coalesced = _define_collective(Planner.plan_all_reduce_coalesced)
    reduce = _define_collective(Planner.plan_reduce)
    all_gather_single_coalesced = _define_collective(Planner.plan_all_gather_single_coalesced)
    allgather_coalesced = _define_collective(Planner.plan_all_gather_coalesced)
    reduce_scatter = _define_collective(Planner.plan_reduce_scatter)
    reduce_scatter_single_coalesced = _define_collective(Planner.plan_reduce_scatter_single_coalesced)
    alltoall = _define_collective(Planner.plan_all_to_all)
    gather = _define_collective(Planner.plan_gather)
    gather_single = _define_collective(Planner.plan_gather_single)
    scatter = _define_collective(Planner.plan_scatter)

    def barrier(self, options: Any = _DEFAULT_OPTIONS) -> dist.Work:
        """Completes after this rank's earlier collectives. Its timeout replaces the group's if it blocks."""
        self._check_open()
        self.call_count += 1
        earlier_works, npu_device = self._tracker.get_pending_works(), self._npu_device

        def finish_earlier_works(_result: None) -> None:
            for work in earlier_works:
                work.finish()
            if npu_device:
                get_completion_stream(npu_device).synchronize()

        plan = [Step(self._planner.transport.barrier, (), None, finish_earlier_works)]
        if self._connections.npu:
            plan.insert(0, Step(self._connections.npu.barrier, ()))
        if options.asyncOp:
            return self._start_plan(plan, [], options.timeout, CPU)
        group_timeout = self._failures.timeout
        if options.timeout > timedelta(0):
            self.set_timeout(options.timeout)
        try:
            self._run_plan(plan)
        finally:
            if self._failures.timeout != group_timeout:
                self.set_timeout(group_timeout)
        return _COMPLETED_WORK

    def monitored_barrier(self, options: Any, wait_all_ranks: bool = False) -> None:
        self._check_open()
        self._connections.message_group.monitored_barrier(options.timeout, wait_all_ranks)

    def get_communicator(self, device: torch.device) -> Communicator | None:
        """Returns None if the ranks span hosts. The first request for an NPU is collective."""
        if self.communicator is None or device == CPU:
            return self.communicator
        self._check_open()
        self._get_planner(device)
        return self._connections.npu

    def reject_call(self, operation: str, error: BaseException, device: torch.device) -> None:
        """Consumes this rank's next call, so that peers get a `MismatchError` that quotes `error`."""
        if self in _open_backends:
            self._connections.reject_call(operation, error, device.type == "npu")

    # Point-to-point messages

    def send(self, tensors: Tensors, destination: int, tag: int) -> dist.Work:
        return self._start_message(send_message, tensors, destination, tag)

    def recv(self, tensors: Tensors, source: int, tag: int) -> dist.Work:
        return self._start_message(receive_message, tensors, source, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> dist.Work:
        return self._start_message(receive_message, tensors, None, tag)

    # Coalescing. Calls start at once. `supports_coalescing` stays False, so that `batch_isend_irecv`
    # returns a `Work` for each message, as on Gloo.

    def start_coalescing(self) -> None:
        self._coalesced_works = []

    def end_coalescing(self) -> dist.Work:
        works, self._coalesced_works = self._coalesced_works or [], None
        outputs = [output for work in works for output in work.outputs]
        return Work([(work, None) for work in works], outputs, self._failures)

    # Memory

    def supports_tensor_alloc(self, device: torch.device | int) -> bool:
        """DDP passes a device index, which is -1 for the CPU, and FSDP passes a device."""
        return self.communicator is not None and device in (-1, CPU)

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Returns an uninitialized tensor in shared memory, which peers read and write with one copy."""
        if self.communicator is None or device.type != "cpu" or size == 0:
            return torch.empty(size, dtype=dtype, device=device)
        return torch.frombuffer(self.communicator.empty(size * dtype.itemsize, "uint8"), dtype=dtype)

    # The group

    @property
    def options(self) -> c10d.BackendOptions:
        return self._options

    def getBackendName(self) -> str:
        return BACKEND_NAME

    def set_timeout(self, timeout: timedelta) -> None:
        self._connections.set_timeout(timeout)
        self._failures.timeout = timeout
        c10d.set_timeout(self._options, timeout)

    def split(self, store: dist.Store, ranks: list[int], options: c10d.BackendOptions) -> "AivBackend | None":
        """Only the members of the new group communicate."""
        if self.rank() not in ranks:
            return None
        global_ranks = self._options.global_ranks_in_group or range(self._size)
        options = _copy_options(options, [global_ranks[rank] for rank in ranks])
        return AivBackend(store, ranks.index(self.rank()), len(ranks), options)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A rank outside a new group has nothing to do."""

    def merge(self, store: dist.Store, options: c10d.BackendOptions, rank: int, size: int) -> "AivBackend":
        return AivBackend(store, rank, size, _copy_options(options, []))

    def register_abort_hook(self, hook_id: int, hook: Callable[[], None]) -> None:
        self._failures.abort_hooks[hook_id] = hook

    def unregister_abort_hook(self, hook_id: int) -> None:
        self._failures.abort_hooks.pop(hook_id, None)

    def get_error(self) -> Any:
        return self._failures.get_error_type()

    def abort(self, reason: str = "its process group was aborted") -> None:
        if self in _open_backends:
            self._failures.is_error_raised = True  # The calls that this fails need no warning.
            self._connections.abort(reason)

    def shutdown(self) -> None:
        """Finishes this rank's collectives, and frees the group. A forked child leaves it to the parent."""
        if self not in _open_backends:
            return
        _open_backends.discard(self)
        self._tracker.close()
        self._connections.close()
        if self._failures.error and not self._failures.is_error_raised:
            message = f"an asynchronous call that was never awaited failed: {self._failures.error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _run_collective(self, create_plan: Callable[..., Plan], *arguments: Any) -> dist.Work:
        """`arguments` start with the outputs and end with the options."""
        self._check_open()
        self.call_count += 1
        tensors, options = list_tensors(arguments[:2]), arguments[-1]
        device = tensors[0].device if tensors else CPU
        try:
            plan = create_plan(self._get_planner(device), *arguments)
        except Exception as error:
            self.reject_call(create_plan.__name__.removeprefix("plan_"), error, device)
            raise self._convert_error(error) from None
        if not options.asyncOp:
            self._run_plan(plan)
            return _COMPLETED_WORK
        outputs = _get_future_value(arguments[0])
        if device != CPU and is_capturing(device):  # A capture records the launches on the caller's stream.
            self._run_plan(plan)
            return Work([], outputs, self._failures)
        return self._start_plan(plan, outputs, options.timeout, device)

    def _get_planner(self, device: torch.device) -> Planner:
        """A group that spans hosts stages NPU tensors through the CPU, since Gloo carries them."""
        if device == CPU:
            return self._planner
        validate_device(device)
        if self._npu_device is None:
            if self.communicator:
                communicator = self._connections.connect_npus(device, self._failures.timeout)
                self._npu_planner = Planner(get_transport(communicator), self.rank(), self._size, device)
            self._npu_device = device
        if device != self._npu_device:
            raise ValueError(f"a tensor is on {device}, but this rank uses {self._npu_device} in this group")
        return self._npu_planner

    def _run_plan(self, plan: Plan) -> None:
        try:
            for step in plan:
                step.run()
        except Exception as error:
            raise self._convert_error(error) from error.__cause__

    def _start_plan(self, plan: Plan, outputs: list[Any], timeout: timedelta, device: torch.device) -> Work:
        steps: list[PendingStep] = []
        try:
            for step in plan:
                steps.append((step.start(True), step.epilogue))
        except HcclError as error:
            steps.append((FailedCall(error), None))
        except Exception as error:
            raise self._convert_error(error) from None
        order = None
        if device != CPU:
            copied = [[outputs, step.out, *step.arguments] for step in plan if step.epilogue]
            order = StreamOrder(device, list_tensors(copied))
        return self._add_to_coalesced_works(
            Work(steps, outputs, self._failures, self._tracker, timeout, order)
        )

    def _start_message(
        self, start: Callable[..., Work], tensors: Tensors, peer: int | None, tag: int
    ) -> Work:
        self._check_open()
        try:
            work = start(self._connections.message_group, self._failures, tensors, peer, tag)
        except Exception as error:
            raise self._convert_error(error) from error.__cause__
        return self._add_to_coalesced_works(work)

    def _check_open(self) -> None:
        if self not in _open_backends:
            raise HcclError("the process group has been destroyed, or belongs to the parent of this process")

    def _add_to_coalesced_works(self, work: Work) -> Work:
        if self._coalesced_works is not None:
            self._coalesced_works.append(work)
        return work

    def _convert_error(self, error: Exception) -> Exception:
        """Returns what to raise for `error`."""
        if isinstance(error, TypeError | ValueError):
            return convert_argument_error(error)
        self._failures.is_error_raised |= isinstance(error, HcclError)
        return self._failures.record_error(error)


def _copy_options(options: c10d.BackendOptions, global_ranks: list[int]) -> c10d.BackendOptions:
    """`options` may be the parent group's own object, or that of another backend."""
    return c10d.create_backend_options(
        BACKEND_NAME, options.group_name, global_ranks, c10d.get_timeout(options)
    )


def _get_future_value(outputs: Tensor | list[Any]) -> list[Any]:
    """As on Gloo, a list of one list of tensors becomes that list."""
    if isinstance(outputs, Tensor):
        return [outputs]
    return outputs[0] if len(outputs) == 1 and isinstance(outputs[0], list) else outputs


@atexit.register
def _shut_down_backends() -> None:
    """The backend's threads must not be inside PyTorch when the interpreter exits."""
    if (uncaught := getattr(sys, "last_exc", None)) is not None:
        for backend in list(_open_backends):
            backend.abort(f"{type(uncaught).__name__}: {uncaught}")
    for backend in list(_open_backends):
        backend.shutdown()
