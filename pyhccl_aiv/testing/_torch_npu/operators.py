"""Runs any operator on NPU tensors with PyTorch's CPU kernel, in the order of the current stream.

An operator is three steps on the stream: copy the inputs to pinned memory, compute, and copy the outputs
back. Usually the calling thread computes, once the stream has delivered the inputs, so errors and shapes that
depend on the data are exact. On a stream that is capturing or stalled, the computation is queued as a host
function instead, and the meta kernel supplies the shapes. The copies back always wait in the task queue.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from . import acl, memory, streams
from .graphs import retain_for_tasks

_CPU_KEYS = torch.DispatchKeySet(torch.DispatchKey.CPU)
_AUTOCAST_KEYS = torch.DispatchKeySet(torch.DispatchKey.AutocastCPU)
_STALL_TIMEOUT_MS = 20
_MAX_ITEM_BYTES = 16
# A write to more separate ranges than this copies their whole span, with the values that it read in the gaps.
_MAX_RANGES = 1024
# These replace every element of `self` without reading it.
_OVERWRITING_OPERATORS = {"aten::copy_", "aten::fill_", "aten::zero_"}
# Their schemas omit that they write these arguments.
_UNDECLARED_WRITES = {"aten::native_batch_norm": {"running_mean", "running_var"}}


def is_on_npu(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "npu"


def run_cpu_kernel(op: Any, *args: Any, **kwargs: Any) -> Any:
    """For kernels that use only the metadata of their arguments, as views do."""
    return op.redispatch(_CPU_KEYS, *args, **kwargs)


def run_operator(op: Any, *args: Any, **kwargs: Any) -> Any:
    """The device's fallback kernel."""
    if op.is_view or torch.Tag.inplace_view in op.tags:
        return run_cpu_kernel(op, *args, **kwargs)
    with _use_plain_dispatch():
        return _Invocation(op, args, kwargs).run()


@contextlib.contextmanager
def _use_plain_dispatch() -> Iterator[None]:
    """Hides the stub's own operators from autograd, autocast and the user's modes."""
    with (
        torch._C._AutoDispatchBelowADInplaceOrView(),
        torch._C._ExcludeDispatchKeyGuard(_AUTOCAST_KEYS),
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
    ):
        yield


class _Operand:
    """An NPU tensor's address and layout. Like a task of torch_npu, it does not keep the tensor alive."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.address, self.dtype = tensor.data_ptr(), tensor.dtype
        self.shape, self.strides = tensor.shape, tensor.stride()
        self.is_conj, self.is_neg = tensor.is_conj(), tensor.is_neg()
        self.nbytes = memory.count_spanned_elements(self.shape, self.strides) * tensor.itemsize
        self.is_dense = self.nbytes == tensor.nbytes
        self.buffer: memory.PinnedBuffer | None = None
        self.buffer_offset = 0

    def create_tensor(self, device: str) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def view_buffer(self) -> torch.Tensor:
        assert self.buffer is not None
        offset = self.buffer_offset // self.dtype.itemsize
        view = self.buffer.view_as(self.dtype).as_strided(self.shape, self.strides, offset)
        view = view.conj() if self.is_conj else view
        return torch._neg_view(view) if self.is_neg else view

    def list_ranges(self) -> list[tuple[int, int]]:
        """Returns the byte offset and length of each contiguous range. Another stream may own the gaps."""
        itemsize = self.dtype.itemsize
        length, starts = 1, [0]
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if stride == length and len(starts) == 1:
                length *= size
            elif len(starts) * size > _MAX_RANGES:
                return [(0, self.nbytes)]
            else:
                starts = [start + index * stride for start in starts for index in range(size)]
        return [(start * itemsize, length * itemsize) for start in starts]


class _Invocation:
    """One call of an operator. Its arguments have an `_Operand` for each NPU tensor."""

    def __init__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._op = op
        parameters = op._schema.arguments
        self._positional_names = [parameter.name for parameter in parameters[: len(args)]]
        values = {**dict(zip(self._positional_names, args, strict=True)), **kwargs}
        self._tensors: dict[_Operand, torch.Tensor] = {}
        self._inputs: list[_Operand] = []
        self._outputs: list[_Operand] = []  # An output that is not also an input is overwritten in full.
        self._uses_host_arrays = False
        self._arguments = {
            parameter.name: self._convert_argument(parameter, values[parameter.name], values)
            for parameter in parameters
            if parameter.name in values
        }
        devices = {tensor.device for tensor in self._tensors.values()} or {values["device"]}
        if len(devices) > 1:
            raise self._create_device_error(*devices)
        self._stream = streams.get_current_stream(devices.pop())
        # The NPU operands that receive the kernel's outputs and then its new results.
        self._destinations: list[_Operand] = []
        self._host_function: Any = None

    def _create_device_error(self, *devices: object) -> RuntimeError:
        found = " and ".join(sorted(map(str, devices)))
        return RuntimeError(f"Expected all tensors to be on the same device, but {self._op} got {found}")

    def _convert_argument(self, parameter: Any, value: Any, values: dict[str, Any]) -> Any:
        name, type_name = self._op._schema.name, str(parameter.type)
        if isinstance(value, list | tuple) and "Tensor" in type_name:
            return [self._convert_argument(parameter, item, values) for item in value]
        if type_name == "Tensor" and isinstance(value, int | float | complex):
            # The dispatcher gives Python a wrapped scalar as a number, which only some operators take back.
            if torch._C._should_allow_numbers_as_tensors(name.partition("::")[2]):
                return value
            tensor = next(item for item in values.values() if isinstance(item, torch.Tensor))
            return torch.tensor(value, dtype=torch.result_type(tensor, value))
        if not isinstance(value, torch.Tensor):
            return value
        if not is_on_npu(value):
            if value.ndim and type_name != "List[Optional[Tensor]]" and name != "aten::copy_":
                raise self._create_device_error("npu", value.device)
            self._uses_host_arrays |= bool(value.ndim or parameter.is_write)
            return value if value.ndim or parameter.is_write else value.clone()
        operand = _Operand(value)
        self._tensors[operand] = value
        is_written = parameter.is_write or parameter.name in _UNDECLARED_WRITES.get(name, ())
        is_overwritten = parameter.is_out or (is_written and name in _OVERWRITING_OPERATORS)
        if is_written:
            self._outputs.append(operand)
        if not (is_overwritten and operand.is_dense):
            self._inputs.append(operand)
        return operand

    def run(self) -> Any:
        try:
            has_downloads = self._enqueue_downloads()
            is_capturing = self._stream.is_capturing()
            is_random = torch.Tag.nondeterministic_seeded in self._op.tags
            if is_capturing:
                is_ready = not (has_downloads or is_random or self._uses_host_arrays)
            else:
                is_ready = not has_downloads or self._stream.wait_for_completion(self._choose_stall_timeout())
            # Queued, an eager random operator would draw from the generator out of program order.
            if not (is_ready or self._uses_host_arrays or (is_random and not is_capturing)):
                with contextlib.suppress(_ShapeDependsOnData):
                    return self._enqueue_computation()
            if not is_ready:
                self._stream.synchronize()  # As on a device, this is an error during a capture.
            results, values = self._call_kernel("cpu")
            results = self._allocate_results(results, values)
            self._store_values(values)
            self._enqueue_uploads()
            return results
        finally:
            self._tensors.clear()
            if self._uses_host_arrays:
                self._arguments.clear()
            retain_for_tasks(self._stream, self)

    def _choose_stall_timeout(self) -> int:
        is_stalled = any(getattr(task, "_host_function", None) for task in list(self._stream.retained))
        return 0 if is_stalled else _STALL_TIMEOUT_MS

    def _enqueue_downloads(self) -> bool:
        """Gives the inputs of each storage one buffer, so that they alias on the host as they do here."""
        by_storage: dict[int, list[_Operand]] = {}
        for operand in self._inputs:
            if operand.nbytes:
                by_storage.setdefault(self._tensors[operand].untyped_storage().data_ptr(), []).append(operand)
        for operands in by_storage.values():
            start = min(operand.address for operand in operands) // _MAX_ITEM_BYTES * _MAX_ITEM_BYTES
            nbytes = max(operand.address + operand.nbytes for operand in operands) - start
            buffer = memory.PinnedBuffer(nbytes, self._stream.owner)
            self._stream.enqueue_copy(buffer.address, start, nbytes, acl.DEVICE_TO_HOST)
            for operand in operands:
                operand.buffer, operand.buffer_offset = buffer, operand.address - start
        return bool(by_storage)

    def _call_kernel(self, device: str) -> tuple[Any, list[torch.Tensor]]:
        """Returns the kernel's result, and its values: the tensors for `_outputs`, then its new tensors."""
        tensors: dict[_Operand, torch.Tensor] = {}

        def convert_value(value: Any) -> Any:
            if isinstance(value, list):
                return [convert_value(item) for item in value]
            if isinstance(value, _Operand):
                is_staged = device == "cpu" and value in self._inputs and value.nbytes
                tensors[value] = value.view_buffer() if is_staged else value.create_tensor(device)
                return tensors[value]
            return torch.device(device) if isinstance(value, torch.device) else value

        kwargs = {name: convert_value(value) for name, value in self._arguments.items()}
        args = [kwargs.pop(name) for name in self._positional_names]
        result = self._op(*args, **kwargs)
        new_tensors = [
            leaf
            for returned, value in zip(self._op._schema.returns, self._split_result(result), strict=True)
            if returned.alias_info is None
            for leaf in pytree.tree_leaves(value)
            if isinstance(leaf, torch.Tensor)
        ]
        return result, [*(tensors[operand] for operand in self._outputs), *new_tensors]

    def _split_result(self, result: Any) -> tuple[Any, ...]:
        count = len(self._op._schema.returns)
        return (result,) if count == 1 else tuple(result) if count else ()

    def _allocate_results(self, result: Any, values: list[torch.Tensor]) -> Any:
        """Returns `result` with NPU tensors for its `values`, which may be meta tensors."""
        replacements = {}
        for index, value in enumerate(values):
            if index >= len(self._outputs):
                tensor = memory.allocate_like(torch.empty_like(value, device="meta"), self._stream.device)
                destination = _Operand(tensor)
            else:
                tensor, destination = self._tensors[self._outputs[index]], self._outputs[index]
                if tensor.shape != value.shape:
                    destination = _Operand(tensor.resize_(value.shape))
            if destination.nbytes and destination.buffer is None:
                destination.buffer = memory.PinnedBuffer(destination.nbytes, self._stream.owner)
            self._destinations.append(destination)
            replacements[id(value)] = tensor
        return pytree.tree_map(lambda leaf: replacements.get(id(leaf), leaf), result)

    def _store_values(self, values: list[torch.Tensor]) -> None:
        for destination, value in zip(self._destinations, values, strict=True):
            # In evaluation the CPU kernel omits the saved statistics that the meta kernel returns.
            is_omitted = not value.numel() and "batch_norm" in self._op._schema.name
            if destination.nbytes and destination not in self._inputs and not is_omitted:
                destination.view_buffer().copy_(value)

    def _enqueue_uploads(self) -> None:
        for operand in self._destinations:
            if operand.buffer is not None:
                source = operand.buffer.address + operand.buffer_offset
                for offset, nbytes in operand.list_ranges():
                    self._stream.enqueue_copy(
                        operand.address + offset, source + offset, nbytes, acl.HOST_TO_DEVICE
                    )

    def _enqueue_computation(self) -> Any:
        try:
            inferred = self._call_kernel("meta")
        except Exception as error:  # An invalid argument fails again in the CPU kernel.
            raise _ShapeDependsOnData from error
        results = self._allocate_results(*inferred)
        invocation = weakref.proxy(self)

        def compute_on_stream(_: object) -> None:
            try:
                with _use_plain_dispatch():
                    invocation._store_values(invocation._call_kernel("cpu")[1])
            except Exception as error:
                invocation._stream.errors.append(error)

        self._host_function = acl.HostFunction(compute_on_stream)
        self._stream.owner.enqueue_call("aclrtLaunchHostFunc", self._stream.handle, self._host_function, None)
        self._enqueue_uploads()
        return results


class _ShapeDependsOnData(Exception):
    pass
