"""Child processes that a test controls itself. Plain rank tests use `aiv.spawn` or the `ranks` marker."""

import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import traceback
from multiprocessing.connection import wait

import cloudpickle
import numpy as np
import psutil

import pyhccl_aiv as aiv
from pyhccl_aiv._job.bootstrap import set_bootstrap_info
from pyhccl_aiv._job.bootstrap_info import BootstrapInfo
from pyhccl_aiv._job.rendezvous import create_token
from pyhccl_aiv._job.supervisor import die_with_parent

from .fork_server import fork_child
from .waiting import has_exited

RESULT_TIMEOUT = 200


def create_shared_array(*shape):
    """Returns float64 zeros that this process shares with its later forks."""
    return np.frombuffer(multiprocessing.RawArray("d", int(np.prod(shape)))).reshape(shape)


def schedule_kill(seconds):
    """Has the kernel end this process after `seconds`, whatever it is executing."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, seconds)


def _run_and_report(function, parent_pid, connection, report):
    status = 1
    try:
        die_with_parent(parent_pid or os.getppid())
        message, status = cloudpickle.dumps((function(connection), None)), 0
    except BaseException:
        message = cloudpickle.dumps((None, traceback.format_exc()))
    with contextlib.suppress(Exception):
        sys.stdout.flush()
        report.send_bytes(message)
    os._exit(status)


class Process:
    """Runs `function(connection)` in a child. `self.connection` is the other end of that duplex pipe.

    By default the child is a fork of this process, and is reaped only by `wait_for_exit` or `close`. With
    `preload`, a tuple of module names, it is a fork of a fresh interpreter that has imported them once.
    """

    def __init__(self, function, *, preload=None):
        self.connection, child_connection = multiprocessing.Pipe()
        self.report, child_report = multiprocessing.Pipe(duplex=False)
        self._exit_code, self._is_own_child = None, preload is None
        if self._is_own_child:
            parent_pid = os.getpid()
            if (pid := os.fork()) == 0:
                self.connection.close()
                _run_and_report(function, parent_pid, child_connection, child_report)
        else:
            main = functools.partial(_run_and_report, function, None)
            pid = fork_child((__name__, *preload), main, self.connection, [child_connection, child_report])
        self.pid, self._process = pid, None
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process = psutil.Process(pid)  # Its `kill` detects a reused process id.
        child_connection.close()
        child_report.close()

    def get_result(self, timeout=RESULT_TIMEOUT):
        """Returns the function's result, or fails with its traceback."""
        assert self.report.poll(timeout), f"process {self.pid} gave no result within {timeout} s"
        try:
            result, failure = cloudpickle.loads(self.report.recv_bytes())
        except EOFError:
            exit_code = self.wait_for_exit() if self._is_own_child else "unknown"
            raise AssertionError(f"process {self.pid} ended with no result, exit code {exit_code}") from None
        assert failure is None, f"process {self.pid} failed:\n{failure}"
        return result

    def receive(self):
        """Returns the child's next message, or fails with its traceback if it has ended."""
        try:
            return self.connection.recv()
        except (EOFError, ConnectionResetError):
            self.get_result()
            raise

    def request(self, message):
        self.connection.send(message)
        return self.receive()

    def wait_for_exit(self):
        """Reaps a fork of this process, and returns its exit code: minus the signal, if one ended it."""
        if self._exit_code is None:
            self._exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self._exit_code

    def close(self):
        """Kills the child if it is still running."""
        if self._process is not None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._process.kill()
        if self._is_own_child:
            self.wait_for_exit()
        self.connection.close()
        self.report.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def run_in_process(function, *, preload=None):
    """Returns `function()`, called in a `Process`."""
    with Process(lambda connection: function(), preload=preload) as process:
        return process.get_result()


class RemoteObject(Process):
    """Holds `factory(*args)` in a child of a fresh interpreter, and calls its methods in order."""

    def __init__(self, factory, *args, preload=()):
        def handle_calls(connection):
            instance = factory(*args)
            while True:
                method, method_args, keywords = connection.recv()
                connection.send(getattr(instance, method)(*method_args, **keywords))

        super().__init__(handle_calls, preload=preload)

    def submit(self, method, *args, **keywords):
        """Starts a call. `receive` returns the result; an exception ends the child and fails there."""
        self.connection.send((method, args, keywords))

    def call(self, method, *args, **keywords):
        self.submit(method, *args, **keywords)
        return self.receive()


class Ranks:
    """Runs `function(rank)` in `size` processes, which nothing stops until the `with` block ends."""

    def __init__(self, function, size, *, preload=None):
        self.processes = []
        for rank in range(size):
            self.processes.append(Process(lambda connection, rank=rank: function(rank), preload=preload))
        self.pids = [process.pid for process in self.processes]

    def get_result(self, rank, timeout=RESULT_TIMEOUT):
        try:
            return self.processes[rank].get_result(timeout)
        except AssertionError as error:
            raise AssertionError(f"rank {rank}: {error}") from None

    def get_results(self, timeout=RESULT_TIMEOUT, *, killed=()):
        """Returns the results in rank order, None for the `killed` ranks. The first failure ends the wait."""
        results = [None] * len(self.processes)
        pending = {process.report: rank for rank, process in enumerate(self.processes) if rank not in killed}
        while pending:
            ready = wait(list(pending), timeout)
            assert ready, f"ranks {sorted(pending.values())} gave no result within {timeout} s"
            for rank in map(pending.pop, ready):
                results[rank] = self.get_result(rank)
        return results

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.close()


class Job(Ranks):
    """Forked ranks that run `body(comm)` or, with `init=False`, a `body(rank)` that calls `aiv.init`."""

    def __init__(self, body, size, *, init=True, **options):
        token, pids = create_token(), create_shared_array(size)

        def has_rank_exited(rank):
            return bool(pids[rank]) and has_exited(int(pids[rank]))

        def run_rank(rank):
            defaults = {"timeout": 60, "runtime": "mock", **options}
            set_bootstrap_info(BootstrapInfo(rank, size, token, range(size), has_rank_exited, defaults))
            return body(aiv.init() if init else rank)

        super().__init__(run_rank, size)
        pids[:] = self.pids
