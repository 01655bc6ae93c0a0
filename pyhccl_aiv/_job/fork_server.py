"""The fresh interpreter that `spawn` starts. It forks the ranks, which call the function."""

import linecache
import os
import pickle
import signal
import socket
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from . import bootstrap, message_channel
from .serialization.pickling import load_call, serialize_result
from .supervisor import die_with_parent, run_job
from .waiting import LOADING_SECONDS

# The sender of the last message: a `JobResult`, or the exception that kept the ranks from starting.
FORK_SERVER_ID = -1


@dataclass(frozen=True)
class SpawnRequest:
    caller_pid: int
    size: int
    options: dict[str, Any]
    call_descriptor: int  # A memory file that holds the pickled function and arguments.
    result_descriptor: int  # The writing end of the caller's message channel.
    imports: list[str]
    cell_sources: dict[str, Any]
    argv: list[str]


def main(request_descriptor: int) -> None:
    with open(request_descriptor, "rb") as file:
        request: SpawnRequest = pickle.load(file)
    die_with_parent(request.caller_pid)
    sys.argv[:] = request.argv
    sys.modules["__main__"] = ModuleType("__main__")  # It receives the definitions of the caller's.
    linecache.cache.update(request.cell_sources)
    result_writer = socket.socket(fileno=request.result_descriptor)
    result_writer.set_inheritable(False)
    result_writer.setblocking(True)
    os.set_inheritable(request.call_descriptor, False)

    def run_rank(rank: int) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pid = os.getpid()
        function, args = load_call(request.call_descriptor)
        result = function(bootstrap.join_job({}, LOADING_SECONDS), *args)
        if os.getpid() != pid:  # The function forked, and this is its child.
            return
        try:
            message_channel.send_message(result_writer, rank, result, serialize_result)
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(f"the function's result cannot be sent back to spawn(): {error}") from error

    message: object
    try:
        message = run_job(run_rank, request.size, request.options, request.imports)
    except Exception as error:  # Invalid options too: validating them here saves the caller some imports.
        message = error
    message_channel.send_message(result_writer, FORK_SERVER_ID, message)
    os._exit(0)  # The caller is waiting, and nothing here needs finalization.
