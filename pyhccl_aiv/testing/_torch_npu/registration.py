"""Registers the device "npu" with PyTorch: its module, its fallback, and the kernels that need more."""

import atexit
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import backend_registration

from . import acl, memory, npu, streams
from .operators import is_on_npu, run_cpu_kernel, run_operator
from .patches import patch_python_methods

_EXIT_TIMEOUT_MS = 1000

aten = torch.ops.aten
_libraries: list[torch.library.Library] = []  # A library's kernels last as long as it does.


@functools.cache
def register_backend() -> None:
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        raise ImportError(f"the torch_npu stub needs a newer PyTorch than {torch.__version__}, such as 2.16")
    backend_registration._setup_privateuseone_for_python_backend("npu", npu)
    _register_kernels()
    patch_python_methods()
    atexit.register(_finish_host_functions)


def _register_kernels() -> None:
    create_library: Any = torch.library.Library
    fallbacks, kernels = create_library("_", "IMPL"), create_library("aten", "IMPL")
    _libraries.extend([fallbacks, kernels])
    fallbacks.fallback(run_operator, "PrivateUse1")
    device_kernels: dict[Any, Callable[..., Any]] = {
        aten.empty.memory_format: functools.partial(_allocate_tensor, aten.empty.memory_format),
        aten.empty_strided.default: functools.partial(_allocate_tensor, aten.empty_strided.default),
        aten.resize_.default: _resize_tensor,
        aten.set_.default: lambda tensor: tensor.set_(tensor.new_empty(0)),
        aten.is_set_to.default: functools.partial(run_cpu_kernel, aten.is_set_to.default),
        aten.copy_.default: _copy_tensor,
        aten._to_copy.default: _convert_tensor,
    }
    # Their generic kernels call an operator that only an external backend implements.
    for op in (aten.convolution.default, aten.convolution_backward.default):
        device_kernels[op] = functools.partial(run_operator, op)
    for op, kernel in device_kernels.items():
        kernels.impl(op, kernel, "PrivateUse1")
    kernels.impl(aten._pin_memory.default, lambda tensor, device=None: tensor.clone(), "CPU")
    for op in (aten.to.device, aten.to.dtype_layout):
        for key in ("CPU", "AutogradCPU", "PrivateUse1", "AutogradPrivateUse1"):
            kernels.impl(op, functools.partial(_move_tensor, op), key)


def _allocate_tensor(op: Any, *args: Any, device: torch.device, **kwargs: Any) -> torch.Tensor:
    with torch._C._DisableTorchDispatch():
        return memory.allocate_like(op(*args, device=torch.device("meta"), **kwargs), device)


def _resize_tensor(tensor: torch.Tensor, shape: Sequence[int], **kwargs: Any) -> torch.Tensor:
    offset = int(tensor.storage_offset())
    nbytes = (offset + torch.Size(shape).numel()) * tensor.itemsize
    if nbytes > tensor.untyped_storage().nbytes():
        memory.resize_storage(tensor.untyped_storage(), nbytes)
    return run_cpu_kernel(aten.resize_.default, tensor, shape, **kwargs)  # type: ignore[no-any-return]


def _copy_tensor(destination: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if is_on_npu(source) and is_on_npu(destination):
        if source.device != destination.device:
            source = source.cpu()
        elif _have_same_bytes(source, destination):
            stream = streams.get_current_stream(destination.device)
            stream.enqueue_copy(
                destination.data_ptr(), source.data_ptr(), source.nbytes, acl.DEVICE_TO_DEVICE
            )
            return destination
    run_operator(aten.copy_.default, destination, source)
    if not (non_blocking or is_on_npu(source)):
        streams.get_current_stream(destination.device).owner.drain()
    return destination


def _have_same_bytes(*tensors: torch.Tensor) -> bool:
    properties = {(tensor.dtype, tensor.shape, tensor.is_conj(), tensor.is_neg()) for tensor in tensors}
    return len(properties) == 1 and all(tensor.is_contiguous() for tensor in tensors)


def _convert_tensor(tensor: torch.Tensor, **kwargs: Any) -> Any:
    """A non-blocking copy to the CPU would need a native allocator of pinned memory."""
    if getattr(kwargs.get("device"), "type", None) == "cpu":
        kwargs["non_blocking"] = False
    return run_cpu_kernel(aten._to_copy.default, tensor, **kwargs)


def _move_tensor(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Resolves a bare "npu" to the current device. PyTorch's guard for Python backends always answers 0."""

    def resolve_device(value: Any) -> Any:
        is_bare = isinstance(value, torch.device) and value.type == "npu" and value.index is None
        return torch.device("npu", streams.get_device_index()) if is_bare else value

    kwargs = {name: resolve_device(value) for name, value in kwargs.items()}
    return op.decompose(*map(resolve_device, args), **kwargs)


def _finish_host_functions() -> None:
    """A host function cannot run once the interpreter is finalized."""
    for device in streams.list_initialized_devices():
        for stream in list(device.streams.values()):
            with contextlib.suppress(RuntimeError):
                stream.wait_for_completion(_EXIT_TIMEOUT_MS)
