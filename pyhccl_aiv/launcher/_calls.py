"""The launcher functions that use a CANN install or the mock."""

import contextlib
import math
import os
from pathlib import Path
from typing import Any

from .._core import settings
from .._core.validation import MAX_INT32, validate_integer
from .._native import launcher as _native
from .._runtime import select_runtime
from ..errors import HcclError
from ._arguments import to_argument_bytes
from ._releases import detect_release_in
from ._table import Kernel, find_kernel


def library_path(*, runtime: str = "auto") -> Path:
    """Loads the ACL runtime and returns its path. `ctypes.CDLL` on that path gives the same copy.

    Args:
        runtime: `"auto"`, `"mock"` or `"cann"`, as for `aiv.init`.

    Raises:
        HcclError: If the runtime cannot be loaded.
    """
    return _get_launcher(runtime).library_path()


def binary_path(kernel: Kernel | str | int, *, runtime: str = "auto") -> Path:
    """Returns the path of a kernel file in the install, whether or not it exists.

    Args:
        kernel: A `Kernel`, its name or its stub key; or the name of a kernel file.
        runtime: `"auto"`, `"mock"` or `"cann"`, as for `aiv.init`.

    Raises:
        ValueError: If there is no such kernel.
    """
    home = select_runtime(runtime).home
    if isinstance(kernel, str) and kernel.endswith(".o"):
        return _native.binary_path(home, kernel)
    release = None
    with contextlib.suppress(HcclError):
        release = detect_release_in(Path(home, "lib64"))
    return _native.binary_path(home, find_kernel(find_kernel(kernel).name, release=release).binary)


def detect_release(*, runtime: str = "auto") -> str:
    """Returns the install's CANN release, one of `RELEASES`. It reads the kernel files and loads nothing.

    Args:
        runtime: `"auto"`, `"mock"` or `"cann"`, as for `aiv.init`.

    Raises:
        HcclError: If the install is missing, or its release is not supported.
    """
    return detect_release_in(Path(select_runtime(runtime).home, "lib64"))


def read_binary(path: str | os.PathLike[str]) -> bytes:
    """Returns the contents of a kernel file.

    Args:
        path: A regular file of at least 1 byte and under 100 MiB.

    Raises:
        HcclError: If the file is missing, unreadable or outside those limits.
    """
    return _native.read_binary(Path(path))


def register(*, device: int | None = None, runtime: str = "auto") -> None:
    """Loads the kernel files and registers every kernel. It is idempotent and thread-safe.

    Args:
        device: The device to make current on this thread. By default the thread keeps its device, or gets
            device 0.
        runtime: `"auto"`, `"mock"` or `"cann"`, as for `aiv.init`.

    Raises:
        HcclError: If the runtime or a kernel cannot be loaded, the release is not supported, or a kernel's
            parameter metadata contradicts its struct. No kernel is then registered.
    """
    index = None if device is None else validate_integer("device", device, 0, MAX_INT32)
    launcher = _get_launcher(runtime)
    launcher.use_device(index)
    launcher.register_kernels()


def unregister(*, runtime: str = "auto") -> None:
    """Unloads every kernel file. Synchronize first. Communicators cannot launch until the next `register`.

    Args:
        runtime: `"auto"`, `"mock"` or `"cann"`, as for `aiv.init`.

    Raises:
        HcclError: For the first file that fails to unload, after unloading the others.
    """
    _get_launcher(runtime).unregister_kernels()


def timeout_us(timeout: float | None = None, *, step_us: int | None = None, runtime: str = "auto") -> int:
    """Returns the timeout that a kernel gets, in microseconds.

    Args:
        timeout: The requested timeout in seconds. 0 is the maximum, 1091 s. The default is
            `HCCL_EXEC_TIMEOUT`, or the maximum.
        step_us: Resolution of the device's timer, in microseconds. By default the current device is queried.
        runtime: `"auto"`, `"mock"` or `"cann"`, as for `aiv.init`.

    Raises:
        ValueError: If `timeout` is negative or NaN.
        HcclError: If the query fails.
    """
    seconds = round_timeout_seconds(timeout)
    if step_us is None:
        return _get_launcher(runtime).timeout_us(seconds)
    return _native.timeout_us(seconds, validate_integer("step_us", step_us))


def launch(
    kernel: Kernel | str | int,
    args: Any,
    *,
    num_blocks: int | None = None,
    stream: int | None = None,
    timeout: float | None = None,
    communicator: str = "",
    runtime: str = "auto",
) -> None:
    """Queues a registered kernel and returns without waiting for it.

    At tag 1, on a release whose kernel does not clear the flags, it first queues the sync sequence that does.

    Args:
        kernel: A `Kernel`, its name or its stub key.
        args: Its argument struct, from `pack` or `explain`. Every member is passed on unchanged, and
            addresses are not checked.
        num_blocks: The block count. It is needed only on CANN 8.5, whose structs have no `numBlocks`.
        stream: An `aclrtStream` handle. The default is the context's default stream.
        timeout: In seconds, as for `timeout_us`.
        communicator: The name that the profiler and a captured graph record for the launch.
        runtime: `"auto"`, `"mock"` or `"cann"`, as for `aiv.init`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the struct's size, data type, rank or block count does not fit the kernel.
        HcclError: If the runtime fails. The kernel may have been queued, so do not reuse its tag.
    """
    if not isinstance(communicator, str):
        raise TypeError(f"communicator must be a name, not {communicator!r}")
    name, packed, seconds = find_kernel(kernel).name, to_argument_bytes(args), round_timeout_seconds(timeout)
    handle = 0 if stream is None else validate_integer("stream", stream)
    blocks = None if num_blocks is None else validate_integer("num_blocks", num_blocks, 0, MAX_INT32)
    launcher = _get_launcher(runtime)
    if isinstance(kernel, Kernel):
        release = launcher.get_release()
        if find_kernel(name, release=release).layout is not kernel.layout:
            raise ValueError(f"{name} has another struct on this install; get it with release={release!r}")
    launcher.launch(name, packed, blocks, handle, seconds, communicator.encode())


def round_timeout_seconds(timeout: float | None) -> int:
    """HCCL counts a timeout in whole seconds, rounded up, and takes 0 for the maximum."""
    if timeout == 0 or (timeout is None and "HCCL_EXEC_TIMEOUT" not in os.environ):
        return 0
    return math.ceil(settings.resolve_timeout(timeout))


def _get_launcher(runtime: str) -> _native.Launcher:
    return _native.Launcher.get_instance(select_runtime(runtime).home)
