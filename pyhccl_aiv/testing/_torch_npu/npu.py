"""The module `torch.npu`. Its names and signatures are those of `torch_npu.npu`."""

import torch

from . import streams
from .graphs import NPUGraph
from .graphs import capture_graph as graph
from .memory import count_allocated_bytes as memory_allocated
from .memory import empty_cache
from .streams import DeviceLike, Event, Stream, set_device, set_stream
from .streams import count_devices as device_count
from .streams import get_current_stream as current_stream
from .streams import is_in_forked_child as _is_in_bad_fork
from .streams import use_device as device
from .streams import use_stream as stream

__all__ = [
    "Event",
    "NPUGraph",
    "Stream",
    "_is_in_bad_fork",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "empty_cache",
    "get_rng_state",
    "graph",
    "is_available",
    "is_current_stream_capturing",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "memory_allocated",
    "set_device",
    "set_rng_state",
    "set_stream",
    "stream",
    "synchronize",
]


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return bool(streams.list_initialized_devices())


def current_device() -> int:
    return streams.get_device_index()


def default_stream(device: DeviceLike = None) -> Stream:
    return streams.get_device(device).get_stream(0)


def synchronize(device: DeviceLike = None) -> None:
    streams.get_device(device).synchronize()


def is_current_stream_capturing() -> bool:
    return is_initialized() and current_stream().is_capturing()


# Random operators run on the CPU, and so share its generator.


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    torch.set_rng_state(new_state)
