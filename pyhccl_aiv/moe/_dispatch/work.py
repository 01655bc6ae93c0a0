"""The result of an asynchronous dispatch or combine."""

import threading
from collections.abc import Callable

from .operands import Array
from .transport import PendingMessages


class DispatchWork[Result]:
    """A dispatch or combine that was started with `async_op=True`.

    Leave the call's arrays unchanged until `wait` has returned, or `is_completed` has returned True. The
    first of these to see the exchange complete also computes the result, and writes `out`.
    """

    def __init__(self, pending: PendingMessages, finish: Callable[[Array], Result]) -> None:
        self._unfinished: tuple[PendingMessages, Callable[[Array], Result]] | None = pending, finish
        self._lock = threading.Lock()
        self._error: Exception | None = None
        self._result: Result

    def wait(self) -> Result:
        """Blocks until the call is complete. It may be called repeatedly.

        Returns:
            What the synchronous call returns.

        Raises:
            ValueError: If a peer rejected the call, or the calls of the ranks differ.
            HcclError: If the exchange failed.
        """
        self._finish()
        if self._error is not None:
            raise self._error
        return self._result

    def is_completed(self) -> bool:
        """Returns whether `wait` would return or raise without waiting for a peer."""
        unfinished = self._unfinished
        if unfinished is not None and not unfinished[0].is_completed():
            return False
        self._finish()
        return True

    def _finish(self) -> None:
        with self._lock:
            if self._unfinished is None:
                return
            pending, finish = self._unfinished
            try:
                self._result = finish(pending.wait())
            except Exception as error:
                self._error = error
            self._unfinished = None
