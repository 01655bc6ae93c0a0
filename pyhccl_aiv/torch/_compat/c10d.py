"""The private names of `torch.distributed` that the backend needs. Each exists in PyTorch 2.9."""

import inspect
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch._C._dynamo import eval_frame

type BackendOptions = Any
"""A `Backend.Options`."""

# The values of c10d's `WorkResult`, which `Work.get_future_result` holds as an int.
RESULT_SUCCESS, RESULT_TIMEOUT, RESULT_COMMUNICATION_ERROR = 0, 1, 2

ErrorType = c10d.ErrorType


class Backend(c10d.Backend):
    """The base class of a backend that is written in Python."""

    call_count = 0

    def _get_sequence_number_for_group(self) -> int:
        return self.call_count


def exclude_from_compilation[Class: type](cls: Class) -> Class:
    """Keeps `torch.compile` out of the methods of `cls`, which run after a graph break, and their callees.

    `torch.compiler.disable` would import the compiler, and add a wrapper to each call.
    """
    skip = eval_frame._FrameAction.SKIP
    for member in vars(cls).values():
        if inspect.isfunction(member):
            eval_frame.set_code_exec_strategy(member.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return cls


def create_backend_options(
    backend_name: str, group_name: str, global_ranks: list[int], timeout: timedelta
) -> BackendOptions:
    options: BackendOptions = c10d.Backend.Options(backend_name, timeout)
    options.group_name, options.global_ranks_in_group = group_name, global_ranks
    return options


def get_timeout(options: BackendOptions) -> timedelta:
    timeout: timedelta = options._timeout
    return timeout


def set_timeout(options: BackendOptions, timeout: timedelta) -> None:
    options._timeout = timeout


def create_completed_work() -> dist.Work:
    """Returns a successful `Work` that is implemented in C++, so that c10d reads it without the GIL."""
    work: dist.Work = c10d.FakeWork()
    return work


def get_source_rank(work: dist.Work) -> int:
    return work._source_rank()


def get_backend(group: dist.ProcessGroup, device: torch.device) -> object:
    """Returns the backend of `group` for tensors on `device`, or None if it has none."""
    if torch.device(device.type) not in group._device_types:
        return None
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each backend.
