"""Records what the ranks do, for `pyhccl-aiv run --trace`. Code that adds spans checks `active` first.

The file is a JSON array of Chrome's trace events. Ranks write unbuffered, so a killed rank loses none.
The format allows the closing bracket to be missing if the launcher is killed too.
"""

import json
import os
import threading
import time
from collections.abc import Callable


class TraceFile:
    """Opened by the launcher and inherited by its ranks."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666)
        self._origin_ns = time.monotonic_ns()
        # Every later event starts with a comma, so the array needs a first element.
        self._write(
            "[", {"ph": "M", "name": "process_name", "pid": os.getpid(), "args": {"name": "launcher"}}
        )

    def add_event(self, **event: object) -> None:
        self._write(",\n", event)

    def to_timestamp(self, monotonic_ns: int) -> float:
        """Converts a `time.monotonic_ns` value to microseconds since the start of the trace."""
        return (int(monotonic_ns) - self._origin_ns) / 1000

    def close(self) -> None:
        os.write(self._fd, b"]\n")
        os.close(self._fd)

    def _write(self, prefix: str, event: dict[str, object]) -> None:
        os.write(self._fd, (prefix + json.dumps(event, default=str, separators=(",", ":"))).encode())


class Tracer:
    """One rank's part of the trace."""

    def __init__(self, file: TraceFile, rank: int) -> None:
        self._file = file
        self._pid = os.getpid()
        file.add_event(ph="M", name="process_name", pid=self._pid, args={"name": f"rank {rank}"})
        file.add_event(ph="M", name="process_sort_index", pid=self._pid, args={"sort_index": rank})

    def span(self, name: str, category: str, begin_ns: int, end_ns: int, **args: object) -> None:
        """Adds a span on the calling thread. The times are those of `time.monotonic_ns`."""
        self._add_event("X", begin_ns, name=name, cat=category, dur=int(end_ns - begin_ns) / 1000, args=args)

    def call(
        self,
        communicator: str,
        name: str,
        perform: Callable[[], object],
        fields: dict[str, object],
    ) -> object:
        """Makes a communicator's call. `perform` adds the call's sizes and counts to `fields`.

        The start event is written first, so that a call which never returns is in the trace.
        """
        self._add_event("B", time.monotonic_ns(), name=name, cat="call", args={"communicator": communicator})
        outcome = {}
        try:
            return perform()
        except BaseException as error:
            outcome["error"] = f"{type(error).__name__}: {error}"
            raise
        finally:
            self._add_event("E", time.monotonic_ns(), name=name, cat="call", args={**fields, **outcome})

    def _add_event(self, phase: str, time_ns: int, **event: object) -> None:
        thread = threading.get_native_id()
        self._file.add_event(
            ph=phase, pid=self._pid, tid=thread, ts=self._file.to_timestamp(time_ns), **event
        )


active: Tracer | None = None
