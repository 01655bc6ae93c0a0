"""Registers the backend with PyTorch, and finds it in a process group."""

import functools
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ..._communicator import Communicator
from ..._job.import_hooks import call_after_import
from .._compat import c10d
from .backend import BACKEND_NAME, AivBackend
from .buffers import CPU

MIN_TORCH_VERSION = (2, 14)


@functools.cache
def register_backend() -> None:
    """Makes `"aiv"` a backend name of `torch.distributed`. Calling it again is harmless."""
    register = functools.partial(
        dist.Backend.register_backend, BACKEND_NAME, _create_backend, extended_api=True
    )
    register(devices=["cpu"])
    # The first backend of a device becomes its default, so torch_npu must register HCCL before this.
    call_after_import("torch_npu", lambda _: register(devices=["cpu", "npu"]))
    # PyTorch creates the groups, and their instances take no attributes.
    dist.ProcessGroup.communicator = property(_get_communicator_attribute)  # type: ignore[attr-defined]


def get_communicator(group: dist.ProcessGroup, device: torch.device = CPU) -> Communicator | None:
    """Returns the communicator of `group`, or None if it has another backend or spans hosts.

    It takes tensors on `device`. The first request for an NPU is collective.
    """
    backend = c10d.get_backend(group, device)
    return backend.get_communicator(device) if isinstance(backend, AivBackend) else None


def reject_call(
    group: Communicator | dist.ProcessGroup,
    error: Exception,
    operation: str = "all_to_all_v",
    device: torch.device = CPU,
) -> NoReturn:
    """Raises `error` instead of making this rank's next call on `group` with tensors on `device`.

    Peers that make the call get a `MismatchError` that quotes `error`, unless `group` has another backend.
    """
    if isinstance(group, Communicator):
        group._reject_call(operation, error)
    elif isinstance(backend := c10d.get_backend(group, device), AivBackend):
        backend.reject_call(operation, error, device)
    raise error


def _get_communicator_attribute(group: dist.ProcessGroup) -> Communicator | None:
    """The `Communicator` for the CPU tensors of an `"aiv"` group, or None if its ranks span hosts."""
    if not isinstance(c10d.get_backend(group, CPU), AivBackend):
        raise AttributeError(f"only a process group on the {BACKEND_NAME!r} backend has a communicator")
    return get_communicator(group)


def _create_backend(request: Any, _backend_options: object) -> AivBackend:
    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < MIN_TORCH_VERSION:
        raise RuntimeError(
            f"the {BACKEND_NAME!r} backend needs PyTorch {'.'.join(map(str, MIN_TORCH_VERSION))} or later, "
            f"but this is {torch.__version__}. Upgrade PyTorch, or pass tensors to a pyhccl_aiv.Communicator."
        )
    options = c10d.create_backend_options(
        BACKEND_NAME, request.group_id, request.global_ranks_in_group, request.timeout
    )
    return AivBackend(request.store, request.group_rank, request.group_size, options)
