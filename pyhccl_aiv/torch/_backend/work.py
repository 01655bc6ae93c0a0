"""Asynchronous calls, as c10d's `Work`.

No call blocks before it is awaited, since a peer may first need something else from this rank. A transport
advances its own calls. What must follow in Python, an epilogue or a future's callbacks, runs on the first
thread that sees the call complete.
"""

import contextlib
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.futures import Future

from ..._job.waiting import poll_with_backoff
from ...errors import CollectiveTimeout
from .._compat import c10d
from .failures import FailureState, format_timeout
from .npu_streams import StreamOrder
from .transport import Epilogue, PendingCall
from .worker import Job, Worker, start_thread

type PendingStep = tuple[PendingCall, Epilogue | None]

_POLL_INTERVAL_SECONDS = 0.02


@c10d.exclude_from_compilation
class Work(dist.Work):
    """Calls in progress. `wait` raises their error with its own type.

    Args:
        steps: The calls, each with its epilogue.
        outputs: The value of `get_future`.
        failures: Is told of an error.
        tracker: Finishes the calls if nobody awaits them. None if they cannot be polled cheaply.
        timeout: If positive, the group is aborted unless the calls complete in this time.
        stream_order: Given if the tensors are on an NPU. `wait` then blocks the host only until the
            kernels are queued, and makes the current stream wait for them.
    """

    def __init__(
        self,
        steps: list[PendingStep],
        outputs: list[Any],
        failures: FailureState,
        tracker: "WorkTracker | None" = None,
        timeout: timedelta | None = None,
        stream_order: StreamOrder | None = None,
    ) -> None:
        super().__init__()
        self._steps = steps
        self.outputs = outputs
        self._failures = failures
        self._tracker = tracker
        self._timeout = timeout if timeout and timeout > timedelta(0) else None
        self._stream_order = stream_order
        self._start_time = time.monotonic()
        self._error: Exception | None = None
        self._is_finished = False
        self._future: Future[list[Any]] | None = None
        self._result_future: Future[int] = Future()
        self._lock = threading.Lock()
        if tracker:
            tracker.add_work(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Waits for the calls. If `timeout` passes first, it raises and leaves them running."""
        if timeout and timeout > timedelta(0) and not self._poll_steps(timeout.total_seconds()):
            raise CollectiveTimeout(f"{format_timeout(timeout)} for the call, which is still running")
        self.finish()
        if self._error:
            self._failures.is_error_raised = True
            raise self._error
        if self._stream_order:
            self._stream_order.block_current_stream()
        return True

    def is_completed(self) -> bool:
        if not (self._is_finished or self._get_remaining_seconds() <= 0 or self._poll_steps(0)):
            return False
        self.finish()
        return self._stream_order is None or self._stream_order.has_ended()

    def result(self) -> list[Any]:
        self.wait()
        return self.outputs

    def get_future(self) -> Future[list[Any]]:
        if self._future is None:
            # Only a callback can fail a future in a way that C++, and so DDP, sees: `set_exception` cannot.
            order = self._stream_order
            finished: Future[None] = Future(devices=[order.device] if order else None)
            self._future = finished.then(lambda _: self.result())

            def complete_future() -> None:
                try:
                    self.finish()
                    if order:
                        order.block_host()
                except Exception as error:  # The device has failed.
                    self._error = self._error or error
                finished.set_result(None)

            if self.is_completed():
                complete_future()
            elif self._tracker:
                self._tracker.submit_job(complete_future)
            else:
                start_thread(complete_future)
        return self._future

    def get_future_result(self) -> Future[int]:
        """Returns the future through which the flight recorder learns the outcome."""
        return self._result_future

    def finish(self) -> None:
        """Waits for the calls and runs their epilogues. An error is kept for `wait`."""
        with self._lock:
            if self._is_finished:
                return
            order = self._stream_order
            try:
                with order.use_completion_stream() if order else contextlib.nullcontext():
                    self._run_steps()
            except Exception as error:
                self._error = self._failures.record_error(error)
            self._steps, self._is_finished = [], True
        if self._tracker:
            self._tracker.remove_work(self)
        if self._error is None:
            self._result_future.set_result(c10d.RESULT_SUCCESS)
        elif isinstance(self._error, CollectiveTimeout):
            self._result_future.set_result(c10d.RESULT_TIMEOUT)
        else:
            self._result_future.set_result(c10d.RESULT_COMMUNICATION_ERROR)

    def _run_steps(self) -> None:
        if self._timeout and not self._poll_steps(self._get_remaining_seconds()):
            message = f"{format_timeout(self._timeout)} for the call, the timeout in its options"
            raise self._failures.abort_group(CollectiveTimeout(message))
        while self._steps:  # A step is removed only once it is complete, so Ctrl-C loses nothing.
            pending, epilogue = self._steps[0]
            result = pending.wait()
            if epilogue:
                epilogue(result)
            del self._steps[0]

    def _get_remaining_seconds(self) -> float:
        timeout_seconds = self._timeout.total_seconds() if self._timeout else float("inf")
        return self._start_time + timeout_seconds - time.monotonic()

    def _poll_steps(self, timeout_seconds: float) -> bool:
        """Returns whether all steps complete within `timeout_seconds`."""
        steps = self._steps.copy()
        return any(
            all(pending.is_completed() for pending, _ in steps) for _ in poll_with_backoff(timeout_seconds)
        )


class FailedCall:
    """A `PendingCall` that could not start."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def wait(self) -> None:
        raise self._error

    def is_completed(self) -> bool:
        return True


class WorkTracker:
    """Finishes the collectives of one group that nobody awaits, as the watchdog of NCCL's backend does.

    It polls them, since waking a thread for each call would cost more than a small call.
    """

    def __init__(self) -> None:
        self._pending_works: dict[Work, None] = {}
        self._future_worker = Worker()
        self._polling_worker = Worker()
        self._is_polling = False
        self._lock = threading.Lock()

    def add_work(self, work: Work) -> None:
        with self._lock:
            self._pending_works[work] = None
            if not self._is_polling:
                self._is_polling = True
                self._polling_worker.submit(self._poll_works)

    def remove_work(self, work: Work) -> None:
        with self._lock:
            del self._pending_works[work]

    def get_pending_works(self) -> Sequence[Work]:
        with self._lock:
            return list(self._pending_works)

    def submit_job(self, job: Job) -> None:
        # A callback that awaits another future, as PowerSGD's do, must not wait for its own thread.
        if self._future_worker.is_current_thread():
            job()
        else:
            self._future_worker.submit(job)

    def close(self) -> None:
        self._future_worker.join()  # Its callbacks may start further collectives.
        for work in self.get_pending_works():
            work.finish()
        self._polling_worker.join()

    def _poll_works(self) -> None:
        while True:
            time.sleep(_POLL_INTERVAL_SECONDS)
            list(map(Work.is_completed, self.get_pending_works()))  # It finishes those that are complete.
            with self._lock:
                if not self._pending_works:
                    self._is_polling = False
                    return
