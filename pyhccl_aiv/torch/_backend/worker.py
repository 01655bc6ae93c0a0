"""A background thread that runs jobs in order."""

import queue
import threading
from collections.abc import Callable

type Job = Callable[[], object]

_IDLE_TIMEOUT_SECONDS = 5.0


def start_thread(job: Job) -> threading.Thread:
    """Runs `job` on a daemon thread, so that an exiting process reaches the handler that aborts its call."""
    thread = threading.Thread(target=job, name="pyhccl_aiv", daemon=True)
    thread.start()
    return thread


class Worker:
    """Its thread starts with the first job and ends when it is idle, so a dropped worker leaks nothing."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def submit(self, job: Job) -> None:
        with self._lock:
            self._jobs.put(job)
            if self._thread is None:
                self._thread = start_thread(self._run_jobs)

    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def join(self) -> None:
        """Waits for the submitted jobs, and for the thread to end."""
        thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            self._jobs.put(None)
            thread.join()

    def _run_jobs(self) -> None:
        timeout = _IDLE_TIMEOUT_SECONDS
        while True:
            try:
                job = self._jobs.get(timeout=timeout)
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._thread = None
                        return
                continue
            if job is None:
                timeout = 0
            else:
                job()
                del job  # It holds tensors.
