"""Forks the ranks of a job, monitors them, and leaves no process behind.

Forking saves each rank the start of an interpreter and the import of NumPy. It is safe because the supervisor
is a fresh process that has run none of the user's code.
"""

import ctypes
import gc
import math
import mmap
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NoReturn

from . import bootstrap, message_channel, torchrun
from .bootstrap_info import BootstrapInfo
from .failures import Failure, sort_by_cause
from .preloading import preload_modules
from .rank_process import PRINT_STACK_SIGNAL, RankProcess
from .rendezvous import create_token
from .thread_pools import limit_thread_pools
from .waiting import POLL_SECONDS

# After a failure, the time for the other ranks to exit by themselves, as they do at their next collective.
_FAILURE_GRACE_SECONDS = 2.0
# After a signal, their time to clean up.
_SIGNAL_GRACE_SECONDS = 3.0
_PRINT_STACK_SECONDS = 0.1
_MAX_PRINTED_STACKS = 8
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_SI_KERNEL = 0x80
_PR_SET_PDEATHSIG = 1


@dataclass
class JobResult:
    # The root cause is first. Ranks that the supervisor stopped are not included.
    failures: list[Failure] = field(default_factory=list)
    # The ranks that exited by themselves with status 0.
    successful_ranks: list[int] = field(default_factory=list)
    # The signal that ended the job, if no rank had failed before it.
    stop_signal: int | None = None
    # After that signal, by rank: where it was interrupted, or else how it ended.
    rank_states: dict[int, str] = field(default_factory=dict)


def run_job(
    main: Callable[[int], None], size: int, options: Mapping[str, Any], imports: Iterable[str]
) -> JobResult:
    """Calls `main(rank)` in `size` forked processes, which `init` connects. Returns when all have exited.

    `options` are the defaults of `init`, and `imports` names modules that `main` is known to need.
    """
    limit_thread_pools(size)
    bootstrap.create_options(options).validate_size(size)
    preload_modules(imports)
    return _Supervisor(main, size, options).run()


def die_with_parent(parent_pid: int) -> None:
    """Has the kernel kill this process when its parent exits, even by SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:
        os._exit(1)


class _Supervisor:
    def __init__(self, main: Callable[[int], None], size: int, options: Mapping[str, Any]) -> None:
        self._main, self._size, self._options = main, size, options
        self._pid = os.getpid()
        self._token = create_token()
        self._exit_flags = mmap.mmap(-1, size)  # Ranks that wait in a rendezvous read them.
        self._report_reader, self._report_writer = message_channel.open_channel()
        self._agent = torchrun.Agent(size)
        self._store_pids: list[int] = []
        self._ranks_by_pid: dict[int, int] = {}  # The processes that have not been reaped.
        self._failures: dict[int, Failure] = {}
        self._result = JobResult()
        self._is_stopping = False
        self._deadline = math.inf

    def run(self) -> JobResult:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, exit statuses are lost.
        signals = {signal.SIGCHLD, *(s for s in _STOP_SIGNALS if signal.getsignal(s) != signal.SIG_IGN)}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
        gc.freeze()  # Otherwise each rank's collector would touch, and so copy, every inherited object.
        sys.stdout.flush()
        with ExitStack() as cleanup:
            cleanup.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            cleanup.callback(self._release_resources)
            for rank in range(self._size):
                if pid := os.fork():
                    self._ranks_by_pid[pid] = rank
                else:
                    self._run_rank(rank, mask)
            while self._ranks_by_pid:
                received = signal.sigtimedwait(signals, POLL_SECONDS)
                if received and received.si_signo in _STOP_SIGNALS:
                    self._handle_signal(received)
                self._reap_children()
                if self._agent.has_pending_client():
                    self._start_store()
        self._result.failures = sort_by_cause(self._failures.values())
        return self._result

    def _release_resources(self) -> None:
        pids = [*self._ranks_by_pid, *self._store_pids]
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        for pid in pids:
            os.waitpid(pid, 0)
        self._agent.close()
        self._report_reader.close()
        self._report_writer.close()

    def _start_store(self) -> None:
        if (pid := os.fork()) == 0:
            try:
                die_with_parent(self._pid)
                self._agent.run_store()
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        self._store_pids.append(pid)
        self._agent.close()

    def _handle_signal(self, received: signal.struct_siginfo) -> None:
        # A terminal's Ctrl-C has reached the ranks already, and a second would interrupt their clean-up.
        is_from_terminal = received.si_signo == signal.SIGINT and received.si_code == _SI_KERNEL
        if self._is_stopping:
            if is_from_terminal:
                self._signal_ranks(signal.SIGKILL)
            return
        if not self._failures:
            self._result.stop_signal = received.si_signo
        self._stop_ranks(None if is_from_terminal else received.si_signo)

    def _reap_children(self) -> None:
        # Reaping comes first: a rank reports before it exits, and its report says more than its status.
        statuses = {}
        for pid in list(self._ranks_by_pid):
            is_reaped, status = os.waitpid(pid, os.WNOHANG)
            if is_reaped:
                statuses[self._ranks_by_pid.pop(pid)] = os.waitstatus_to_exitcode(status)
        reports: dict[int, Failure] = dict(message_channel.receive_messages(self._report_reader))
        for rank, status in statuses.items():
            self._exit_flags[rank] = True
            if status or self._is_stopping:
                reports.setdefault(rank, Failure.from_status(rank, status, is_stopped=self._is_stopping))
            else:
                self._result.successful_ranks.append(rank)

        if reports and not (self._failures or self._is_stopping):
            self._deadline = time.monotonic() + _FAILURE_GRACE_SECONDS
        for rank, failure in reports.items():
            if self._is_stopping:
                self._result.rank_states.setdefault(rank, failure.state or failure.summary)
            else:
                self._failures.setdefault(rank, failure)
        if time.monotonic() >= self._deadline:
            if self._result.stop_signal:
                self._print_stacks()
            self._stop_ranks(signal.SIGKILL if self._is_stopping else signal.SIGTERM)

    def _print_stacks(self) -> None:
        """Has the ranks that did not stop print their stacks, one after the other."""
        for pid, rank in list(self._ranks_by_pid.items())[:_MAX_PRINTED_STACKS]:
            print(
                f"rank {rank} did not stop within {_SIGNAL_GRACE_SECONDS:g} s:", file=sys.stderr, flush=True
            )
            os.kill(pid, PRINT_STACK_SIGNAL)
            time.sleep(_PRINT_STACK_SECONDS)

    def _stop_ranks(self, signal_number: int | None) -> None:
        self._is_stopping = True
        self._deadline = time.monotonic() + _SIGNAL_GRACE_SECONDS
        if signal_number is not None:
            self._signal_ranks(signal_number)

    def _signal_ranks(self, signal_number: int) -> None:
        for pid in self._ranks_by_pid:
            os.kill(pid, signal_number)

    def _has_exited(self, rank: int) -> bool:
        return bool(self._exit_flags[rank])

    def _run_rank(self, rank: int, mask: set[int | signal.Signals]) -> NoReturn:
        def run_main() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            self._main(rank)

        try:
            die_with_parent(self._pid)
            self._report_reader.close()
            self._agent.configure_rank(rank)
            info = BootstrapInfo(
                rank, self._size, self._token, range(self._size), self._has_exited, self._options
            )
            RankProcess(info, self._report_writer).run(run_main)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
