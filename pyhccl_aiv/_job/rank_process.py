"""The start and the exit of a rank that the supervisor has forked."""

import atexit
import ctypes
import faulthandler
import io
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from .._native.diagnostics import take_unawaited_errors
from . import bootstrap, message_channel
from .bootstrap_info import BootstrapInfo, close_communicators
from .failures import Failure, summarize_error
from .npu_stub import autoload_npu_stub
from .preloading import reseed_generators

PRINT_STACK_SIGNAL = signal.SIGRTMIN + 9


class RankProcess:
    """Runs a rank's program, and reports its first failure to the supervisor through `report_writer`."""

    def __init__(self, info: BootstrapInfo, report_writer: socket.socket) -> None:
        self._info, self._report_writer = info, report_writer
        self._pid = os.getpid()
        self._has_failed = False

    def run(self, main: Callable[[], None]) -> NoReturn:
        status = 1
        try:
            self._configure_process()
            main()
            status = 0
        except SystemExit as request:
            status = _get_exit_status(request)
            if status and self._is_rank():
                self._report(Failure.from_status(self._info.rank, status), f"exited with status {status}")
        except BaseException as error:
            if self._is_rank():
                self._report_error(error)
            else:
                sys.excepthook(type(error), error, error.__traceback__)
        finally:
            # Joins threads, runs exit handlers and flushes files, and never returns into the supervisor.
            ctypes.pythonapi.Py_Exit(status)
        raise AssertionError("Py_Exit returned")

    def _is_rank(self) -> bool:
        """False in a child that the program has forked."""
        return os.getpid() == self._pid

    def _configure_process(self) -> None:
        os.environ.update(PYHCCL_AIV_RANK=str(self._info.rank), PYHCCL_AIV_SIZE=str(self._info.size))
        if self._info.rank:
            with open(os.devnull) as null_device:
                os.dup2(null_device.fileno(), 0)
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):  # One write per line keeps the ranks' lines apart.
                stream.reconfigure(line_buffering=True, write_through=False)
        reseed_generators()
        autoload_npu_stub()
        faulthandler.register(PRINT_STACK_SIGNAL, file=2)  # It works while native code holds the GIL.
        bootstrap.set_bootstrap_info(self._info)
        # This runs after the program's own threads and exit handlers, which may still wait for a call.
        atexit.register(self._report_unawaited_errors)

    def _report_unawaited_errors(self) -> None:
        """The native code prints each such error. The supervisor gets the first, with its type."""
        if self._has_failed or not self._is_rank():
            return
        close_communicators()
        if errors := take_unawaited_errors():
            errors[0].add_note("The call was asynchronous, and the program never waited for it.")
            self._report_error(errors[0])

    def _report_error(self, error: BaseException) -> None:
        failure = Failure.from_error(self._info.rank, error, bootstrap.get_communicator())
        self._report(failure, summarize_error(error))

    def _report(self, failure: Failure, abort_reason: str) -> None:
        """Notifies the supervisor before the peers, so that the cause arrives before their failures."""
        self._has_failed = True
        with suppress(OSError):  # With no free descriptor, the supervisor still gets the exit status.
            message_channel.send_message(self._report_writer, failure.rank, failure)
        if comm := bootstrap.get_communicator():
            comm.abort(abort_reason)


def _get_exit_status(request: SystemExit) -> int:
    if request.code is None or isinstance(request.code, int):
        return (request.code or 0) % 256
    print(request.code, file=sys.stderr)
    return 1
