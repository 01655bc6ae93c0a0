"""The error state of a process group."""

import os
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from ...errors import CollectiveTimeout, HcclError, PeerLostError
from .._compat.c10d import ErrorType

_TIMEOUT_PHRASE = "Timed out waiting"  # Programs that restart jobs look for Gloo's wording.
_STACK_TRACE_VARIABLE = "TORCH_INCLUDE_STACK_TRACE"


def format_timeout(timeout: timedelta) -> str:
    return f"{_TIMEOUT_PHRASE} {timeout // timedelta(milliseconds=1)}ms"


def _run_abort_hooks(hooks: list[Callable[[], None]]) -> None:
    """A hook holds the GIL while it waits for the dump's thread, which would need it for the stack traces.

    That attempt would block the process for 15 s, and then be repeated without them.
    """
    previous = os.environ.get(_STACK_TRACE_VARIABLE)
    os.environ[_STACK_TRACE_VARIABLE] = "0"
    try:
        for hook in hooks:
            hook()
    finally:
        if previous is None:
            os.environ.pop(_STACK_TRACE_VARIABLE, None)
        else:
            os.environ[_STACK_TRACE_VARIABLE] = previous


class FailureState:
    """Keeps the first error of a group, and then runs c10d's abort hooks: one dumps the flight recorder.

    Attributes:
        timeout: The group's timeout.
        error: The first `HcclError`.
        is_error_raised: Whether the program has seen an error.
        abort_hooks: By c10d's hook id.
    """

    def __init__(self, timeout: timedelta, abort_connections: Callable[[str], None]) -> None:
        self.timeout = timeout
        self.error: HcclError | None = None
        self.is_error_raised = False
        self.abort_hooks: dict[int, Callable[[], None]] = {}
        self._abort_connections = abort_connections
        self._lock = threading.Lock()

    def record_error[Error: BaseException](self, error: Error) -> Error:
        """Returns `error`, which is ignored unless it is the first `HcclError`."""
        with self._lock:
            if self.error or not isinstance(error, HcclError):
                return error
            self.error = error
        if isinstance(error, CollectiveTimeout) and _TIMEOUT_PHRASE not in str(error):
            error.args = (f"{str(error).rstrip('.')}. {format_timeout(self.timeout)}.",)
        _run_abort_hooks(list(self.abort_hooks.values()))
        return error

    def abort_group(self, error: HcclError) -> HcclError:
        """Records and returns `error`, which the transport does not know of, and fails the peers' calls."""
        self.record_error(error)
        self._abort_connections(str(error))
        return error

    def get_error_type(self) -> Any:
        if self.error is None:
            return ErrorType.SUCCESS
        if isinstance(self.error, CollectiveTimeout):
            return ErrorType.TIMEOUT
        return ErrorType.REMOTE_ERROR if isinstance(self.error, PeerLostError) else ErrorType.COMM_ERROR
