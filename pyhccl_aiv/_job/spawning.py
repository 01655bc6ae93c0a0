"""`spawn`: the caller's side."""

from __future__ import annotations

import codecs
import inspect
import os
import pickle
import selectors
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import IO, Any, TextIO

from .._core.validation import MAX_INT32, validate_integer
from ..errors import PeerLostError
from . import message_channel
from .failures import Failure, describe_exit_status, sort_by_cause
from .fork_server import FORK_SERVER_ID, SpawnRequest
from .serialization.pickling import collect_cell_sources, serialize_call
from .supervisor import JobResult
from .waiting import POLL_SECONDS

# Until it has ranks to stop, Ctrl-C ends the fork server without a traceback of its own.
_FORK_SERVER_PROGRAM = """\
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
sys.path[:] = sys.argv[2:]
from pyhccl_aiv._job.fork_server import main
main(int(sys.argv[1]))"""
_INTERPRETER_FLAGS = {
    "optimize": "-O",
    "dont_write_bytecode": "-B",
    "no_user_site": "-s",
    "no_site": "-S",
    "ignore_environment": "-E",
    "verbose": "-v",
    "bytes_warning": "-b",
    "isolated": "-I",
    "safe_path": "-P",
}
_PIPE_READ_BYTES = 1 << 20


@dataclass(frozen=True)
class SpawnOutcome:
    results: dict[int, Any]  # By rank, of the ranks whose function returned.
    failures: list[Failure]  # The root cause is first.


def spawn[Result](fn: Callable[..., Result], size: int, /, *args: Any, **options: Any) -> list[Result]:
    """Calls `fn(comm, *args)` in `size` new processes, one for each rank, and returns their results.

    `comm` is the rank's default `Communicator`. The ranks also get torchrun's environment variables, so
    `torch.distributed.init_process_group(backend)` works in `fn`. If a rank fails, the others are stopped.

    Args:
        fn: A function that is neither a coroutine nor a generator. It may be a lambda or a closure, and may
            be defined in a notebook, a test, or a script without a `__main__` guard. It is pickled with the
            variables that it uses, so each rank has its own copies.
        size: Number of ranks, from 1 to 768.
        *args: Further arguments of `fn`, pickled for every rank.
        **options: Options of `init`, such as `timeout` in seconds. They are the defaults of every `init` in
            the job.

    Returns:
        The value that `fn` returned on each rank, in rank order.

    Raises:
        TypeError: If `fn` is not a plain function, `size` is not an integer, an option is unknown, or `fn`,
            `args` or a result cannot be pickled.
        ValueError: If `size` or an option is out of range.
        PeerLostError: If a rank exits or is killed before `fn` returns.
        Exception: The root cause among the exceptions of the ranks, which may be that of an asynchronous call
            that was never waited for. Its `rank` attribute is the rank, and its `__cause__` holds the
            traceback there.
    """
    outcome = run_ranks(fn, size, *args, **options)
    if outcome.failures:
        raise outcome.failures[0].to_error(size)
    return [outcome.results[rank] for rank in range(size)]


def run_ranks(fn: Callable[..., Any], size: int, /, *args: Any, **options: Any) -> SpawnOutcome:
    """Like `spawn`, but returns every rank's result or failure instead of raising the root cause."""
    if not callable(fn):
        raise TypeError(f"spawn(fn, size): fn must be callable, not {fn!r}")
    if inspect.iscoroutinefunction(fn) or inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise TypeError("spawn needs a plain function: the body of a coroutine or generator would never run")
    size = validate_integer("size", size, 1, MAX_INT32)

    with ExitStack() as stack:
        reader, writer = map(stack.enter_context, message_channel.open_channel())
        server = stack.enter_context(_start_fork_server(fn, size, args, options, writer))
        messages: dict[int, Any] = {}
        try:
            _wait_for_job(server, reader, messages)
        except BaseException:
            _interrupt_job(server, reader)
            raise

    job: JobResult | Exception | None = messages.pop(FORK_SERVER_ID, None)
    if isinstance(job, Exception):
        raise job
    if job is None or job.stop_signal:
        status = -job.stop_signal if job and job.stop_signal else server.returncode
        raise PeerLostError(f"the process that runs the ranks {describe_exit_status(status)}")
    failures = job.failures
    if all(failure.is_secondary for failure in failures):
        early_exits = [
            Failure(rank, "exited before its function returned")
            for rank in job.successful_ranks
            if rank not in messages
        ]
        failures = sort_by_cause([*failures, *early_exits])
    return SpawnOutcome(messages, failures)


def _start_fork_server(
    fn: Callable[..., Any], size: int, args: tuple[Any, ...], options: dict[str, Any], writer: socket.socket
) -> subprocess.Popen[bytes]:
    with message_channel.open_memory_file() as call_file, message_channel.open_memory_file() as request_file:
        try:
            imports = serialize_call((fn, args), call_file)
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"cannot send the function, its arguments and the variables it uses to the ranks: {error}. "
                "Create that object inside the function."
            ) from error
        call_file.flush()
        descriptors = call_file.fileno(), writer.fileno()
        request = SpawnRequest(
            os.getpid(), size, options, *descriptors, imports, collect_cell_sources(), sys.argv
        )
        pickle.dump(request, request_file)
        request_file.seek(0)

        stdout, stderr = (
            _choose_output(sys.stdout, sys.__stdout__),
            _choose_output(sys.stderr, sys.__stderr__),
        )
        encoding = {"PYTHONIOENCODING": "utf-8"} if stdout or stderr else {}
        program = ["-c", _FORK_SERVER_PROGRAM, str(request_file.fileno()), *map(str, sys.path)]
        return subprocess.Popen(
            [sys.executable, *_list_interpreter_flags(), *program],
            env={**os.environ, **encoding},
            pass_fds=[request_file.fileno(), *descriptors],
            stdout=stdout,
            stderr=stderr,
        )


def _list_interpreter_flags() -> list[str]:
    """Returns the command-line flags that reproduce this interpreter's settings."""
    flags = [flag for name, flag in _INTERPRETER_FLAGS.items() for _ in range(getattr(sys.flags, name))]
    flags += [f"-W{option}" for option in sys.warnoptions]
    return flags + [
        f"-X{name}" if value is True else f"-X{name}={value}" for name, value in sys._xoptions.items()
    ]


def _choose_output(stream: TextIO | None, original: TextIO | None) -> int | None:
    """The ranks inherit the caller's stream, unless a notebook or a test has replaced it."""
    if stream is None:
        return None
    stream.flush()
    return None if stream is original else subprocess.PIPE


class _OutputForwarder:
    def __init__(self, pipe: IO[bytes], stream: TextIO) -> None:
        self._pipe, self._stream = pipe, stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def __call__(self) -> bool:
        """Forwards the available output. Returns False at the end of the pipe."""
        data = os.read(self._pipe.fileno(), _PIPE_READ_BYTES)
        self._stream.write(self._decoder.decode(data, final=not data))
        return bool(data)


def _wait_for_job(server: subprocess.Popen[bytes], reader: socket.socket, messages: dict[int, Any]) -> None:
    """Forwards output and collects messages until the job has ended."""
    with selectors.DefaultSelector() as selector:
        selector.register(reader, selectors.EVENT_READ)
        for pipe, stream in ((server.stdout, sys.stdout), (server.stderr, sys.stderr)):
            if pipe:
                selector.register(pipe, selectors.EVENT_READ, _OutputForwarder(pipe, stream))
        has_ended = False
        while not has_ended:
            # The pipes may never close, as a process that a rank started can outlive the job.
            has_ended = FORK_SERVER_ID in messages or server.poll() is not None
            for key, _ in selector.select(0 if has_ended else POLL_SECONDS):
                if key.fileobj is reader:
                    messages.update(message_channel.receive_messages(reader))
                elif not key.data():
                    selector.unregister(key.fileobj)


def _interrupt_job(server: subprocess.Popen[bytes], reader: socket.socket) -> None:
    """Stops the job as Ctrl-C does. A second Ctrl-C ends the ranks' clean-up."""
    try:
        server.send_signal(signal.SIGINT)
        with suppress(Exception):
            _wait_for_job(server, reader, {})
    finally:
        server.kill()
        server.wait()
