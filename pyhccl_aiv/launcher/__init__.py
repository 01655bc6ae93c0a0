"""The layer under the collectives: HCCL's kernel table, its argument structs, and raw launches."""

import importlib

from ._arguments import LAYOUTS, Layout, Member
from ._calls import (
    binary_path,
    detect_release,
    launch,
    library_path,
    read_binary,
    register,
    timeout_us,
    unregister,
)
from ._observers import set_profiler
from ._records import Launch, LaunchEvent
from ._table import RELEASES, ArgsType, Kernel, find_kernel, kernels, pack, stub_key, unpack

__all__ = [
    "LAYOUTS",
    "RELEASES",
    "ArgsType",
    "Kernel",
    "Launch",
    "LaunchEvent",
    "Layout",
    "Member",
    "binary_path",
    "detect_release",
    "find_kernel",
    "kernels",
    "launch",
    "library_path",
    "pack",
    "read_binary",
    "register",
    "set_profiler",
    "stub_key",
    "timeout_us",
    "unpack",
    "unregister",
]

# These register callbacks with the extension, so they must load under `-X lazy_imports=all` too.
importlib.import_module("._observers", __name__)
importlib.import_module("._releases", __name__)
