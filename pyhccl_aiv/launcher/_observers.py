"""Passes the launcher's events to `logging`, the tracer and the profiler.

While none of them listens, a launch does not enter Python.
"""

import atexit
import logging
import threading
from collections.abc import Callable
from pathlib import Path

from .._native import launcher as _native
from ._records import LaunchEvent
from ._table import find_kernel

type Listener = Callable[[LaunchEvent], object]

logger = logging.getLogger("pyhccl_aiv.launcher")
_profiler: Listener | None = None
_tracer: Listener | None = None
_profiler_lock = threading.RLock()


def set_profiler(profiler: Listener | None) -> Listener | None:
    """Sets the function that is called with a `LaunchEvent` after every launch of this process.

    It runs on the launching thread, once the kernel is queued, and must not use a communicator. An exception
    from it goes to `sys.unraisablehook` and does not fail the launch.

    Args:
        profiler: The function, or None to remove it.

    Returns:
        The previous profiler, or None.

    Raises:
        TypeError: If `profiler` is not callable.
    """
    global _profiler
    if profiler is not None and not callable(profiler):
        raise TypeError(f"the profiler must be callable or None, not {profiler!r}")
    with _profiler_lock:
        previous, _profiler = _profiler, profiler
    _native.update_observer(_has_listener)
    return previous


def set_launch_tracer(tracer: Listener | None) -> None:
    """Sets a second listener, for `run --trace`, so that the user's profiler stays independent of it."""
    global _tracer
    _tracer = tracer
    _native.update_observer(_has_listener)


def _has_listener() -> bool:
    # Not `isEnabledFor`, whose cache is stale while another thread is inside `setLevel`.
    is_logging = logger.manager.disable < logging.INFO and logger.getEffectiveLevel() <= logging.INFO
    return is_logging or _profiler is not None or _tracer is not None


def _handle_load(path: Path) -> None:
    logger.info("loading the kernel file %s", path)


def _handle_launch(
    kernel: str,
    release: str,
    args: bytes,
    timeout_us: int,
    num_blocks: int,
    stream: int,
    communicator: bytes,
    begin_ns: int,
    end_ns: int,
) -> None:
    if not _has_listener():
        _native.update_observer(_has_listener)
        return
    name = communicator.decode(errors="replace")
    event = LaunchEvent(
        find_kernel(kernel, release=release), args, timeout_us, num_blocks, stream, name, begin_ns, end_ns
    )
    if logger.isEnabledFor(logging.INFO):
        layout = event.kernel.layout
        scalars = layout.format_members(args, arrays=False)
        logger.info("launched %s: timeout_us=%d %s", kernel, timeout_us, scalars)
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("arrays of %s: %s", kernel, layout.format_members(args, arrays=True))
    for listener in (_tracer, _profiler):
        if listener is not None:
            listener(event)


# These objects determine the logger's effective level.
_native.register_observer(
    _handle_load, _handle_launch, (logger, logging.getLogger("pyhccl_aiv"), logging.root, logger.manager)
)
_native.update_observer(_has_listener)
atexit.register(_native.disable_other_threads)
