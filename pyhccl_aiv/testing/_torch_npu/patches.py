"""Replaces the methods of PyTorch that would need a native allocator, streams or device guard."""

from typing import Any

import torch

from . import memory, npu
from .operators import is_on_npu

_create_storage: Any = torch.UntypedStorage.__new__
_resize_storage: Any = torch.UntypedStorage.resize_
_record_stream: Any = torch.Tensor.record_stream
_initialize_future: Any = torch.futures.Future.__init__
_set_future_result: Any = torch.futures.Future.set_result


def patch_python_methods() -> None:
    for owner, name, replacement in (
        (torch.UntypedStorage, "__new__", staticmethod(_create_any_storage)),
        (torch.UntypedStorage, "resize_", _resize_any_storage),
        (torch.Tensor, "record_stream", _record_any_stream),
        (torch.futures.Future, "__init__", _initialize_any_future),
        (torch.futures.Future, "set_result", _set_any_future_result),
        (torch.accelerator, "current_device_index", npu.current_device),
        (torch.accelerator, "set_device_index", npu.set_device),
        (torch.accelerator, "current_stream", npu.current_stream),
        (torch.accelerator, "set_stream", npu.set_stream),
        (torch.accelerator, "synchronize", npu.synchronize),
    ):
        setattr(owner, name, replacement)


def _create_any_storage(cls: type, *args: Any, **kwargs: Any) -> Any:
    if (device := kwargs.get("device")) is not None and torch.device(device).type == "npu":
        return memory.allocate_bytes(args[0] if args else 0, device).untyped_storage()
    return _create_storage(cls, *args, **kwargs)


def _resize_any_storage(storage: Any, nbytes: int) -> Any:
    return (memory.resize_storage if storage.device.type == "npu" else _resize_storage)(storage, nbytes)


def _record_any_stream(tensor: Any, stream: Any) -> None:
    (memory.record_stream if is_on_npu(tensor) else _record_stream)(tensor, stream)


def _initialize_any_future(future: Any, *, devices: Any = None) -> None:
    devices = [torch.device(device) for device in devices or ()]
    _initialize_future(future, devices=[device for device in devices if device.type != "npu"])
    future._npu_devices = [device for device in devices if device.type == "npu"]


def _set_any_future_result(future: Any, result: Any) -> None:
    """A device's future makes its consumers' streams wait for the producer's. Here the producer waits."""
    for device in getattr(future, "_npu_devices", ()):
        if not (stream := npu.current_stream(device)).is_capturing():
            stream.synchronize()
    _set_future_result(future, result)
