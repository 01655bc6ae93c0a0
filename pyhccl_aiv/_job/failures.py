"""Describes the failure of a rank, and finds the root cause among the failures of a job."""

import io
import pickle
import signal
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ..errors import CollectiveTimeout, MismatchError, PeerLostError
from .waiting import format_ranks

if TYPE_CHECKING:
    from .._communicator import Communicator

_PACKAGE_DIRECTORY = f"{Path(__file__).parents[1]}/"


class RankTraceback(Exception):
    """The `__cause__` of an exception that `spawn` re-raises: its traceback on the rank."""


@dataclass(frozen=True)
class Failure:
    rank: int
    summary: str  # Completes "rank 2 ...".
    exit_code: int = 1
    traceback: str = ""
    state: str = ""  # The source line that raised, and the last call of the default communicator.
    pickled_error: bytes = b""
    is_secondary: bool = False  # Another rank's failure caused it.

    @classmethod
    def from_status(cls, rank: int, status: int, *, is_stopped: bool = False) -> Self:
        """`is_stopped` says that the supervisor was stopping the job, and so sent any SIGKILL."""
        summary = "was killed" if is_stopped and status == -signal.SIGKILL else describe_exit_status(status)
        return cls(rank, summary, (status or 1) if status >= 0 else 128 - status)

    @classmethod
    def from_error(cls, rank: int, error: BaseException, comm: "Communicator | None") -> Self:
        """`comm` is the rank's default communicator."""
        failure_origin = comm.failure_origin if comm else None
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = dropwhile(_is_package_frame, report.stack)
        is_secondary = any(_is_caused_by_peer(link, rank, failure_origin) for link in _walk_chain(error))
        return cls(
            rank,
            f"raised {summarize_error(error)}",
            128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1,
            "".join(report.format()).rstrip(),
            _describe_state(report.stack, comm),
            _pickle_error(error),
            is_secondary,
        )

    def describe(self, size: int, ranks: Sequence[int] = ()) -> str:
        """`ranks` are all that had this failure."""
        subject = f"{format_ranks(ranks or [self.rank])} of {size}"
        return f"{subject} failed:\n{self.traceback}" if self.traceback else f"{subject} {self.summary}"

    def to_error(self, size: int) -> BaseException:
        """Returns the rank's exception if it can be unpickled, else a `PeerLostError` that describes it."""
        error: BaseException = PeerLostError(f"rank {self.rank} of {size} {self.summary}")
        with suppress(Exception):
            error = pickle.loads(self.pickled_error)
            vars(error).setdefault("__notes__", []).append(f"Raised on rank {self.rank} of {size}.")
        vars(error).setdefault("rank", self.rank)
        if self.traceback:
            BaseException.__setattr__(error, "__cause__", RankTraceback(self.describe(size)))
        return error


def describe_exit_status(status: int) -> str:
    """`status` is as in `subprocess`: negative for a signal."""
    if status >= 0:
        return f"exited with status {status}"
    hint = " (out of memory?)" if status == -signal.SIGKILL else ""
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}{hint}"


def sort_by_cause(failures: Iterable[Failure]) -> list[Failure]:
    """Reorders failures from their order of arrival, so that the root cause is first."""
    return sorted(failures, key=lambda failure: failure.is_secondary)


def describe_failures(failures: Sequence[Failure], size: int) -> str:
    """Formats each distinct failure in full, and each secondary one in a line."""
    groups: dict[str, list[Failure]] = {}
    secondary_lines = []
    for failure in failures:
        if failure.is_secondary and groups:
            secondary_lines.append(f"then rank {failure.rank} {failure.summary}")
        else:
            groups.setdefault(failure.traceback or failure.summary, []).append(failure)
    parts = [group[0].describe(size, [failure.rank for failure in group]) for group in groups.values()]
    return "\n\n".join([*parts, "\n".join(secondary_lines)]).rstrip()


def summarize_error(error: BaseException) -> str:
    """Returns the exception's type and the first line of its message."""
    lines = traceback.TracebackException(type(error), error, None).format_exception_only()
    return "".join(lines).partition("\n")[0]


def _describe_state(stack: traceback.StackSummary, comm: "Communicator | None") -> str:
    state = "was outside any call of the default communicator"
    if comm and (history := comm.history()):
        call = history[-1]
        verb = {"done": "had finished", "refused": "had rejected"}.get(call.status, "was in")
        state = f"{verb} {call.operation} (call {call.number})"
    # The innermost line of the user's own code, or else of a library.
    frames = [frame for frame in stack if not _is_package_frame(frame)]
    library_directories = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    frames = [frame for frame in frames if not frame.filename.startswith(library_directories)] or frames
    return f"{state}, at {frames[-1].filename}:{frames[-1].lineno}: {frames[-1].line}" if frames else state


def _pickle_error(error: BaseException) -> bytes:
    """Returns empty bytes if `error` cannot be pickled."""
    from .serialization.pickling import serialize_result

    if isinstance(error, KeyboardInterrupt):  # Re-raised, it would look like the caller's own Ctrl-C.
        return b""
    for form in (error, _ExceptionState(error)):
        with suppress(Exception), io.BytesIO() as file:
            serialize_result(form, file)
            if str(pickle.loads(file.getvalue())) == str(error):
                return file.getvalue()
    return b""


@dataclass
class _ExceptionState:
    """Pickles as an exception whose constructor takes other arguments than its `args`."""

    error: BaseException

    def __reduce__(self) -> Any:
        from tblib.pickling_support import pickle_exception

        for link in ("__cause__", "__context__", "__traceback__"):  # `Failure` has them as text.
            BaseException.__setattr__(self.error, link, None)
        return pickle_exception(self.error)


def _walk_chain(error: BaseException | None) -> Iterator[BaseException]:
    visited = set()
    while error is not None and id(error) not in visited:
        visited.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _is_caused_by_peer(error: BaseException, rank: int, failure_origin: int | None) -> bool:
    if isinstance(error, CollectiveTimeout):
        return failure_origin not in (None, rank)
    # With no origin, a mismatch is another communicator's, and may quote a peer's rejection.
    return isinstance(error, PeerLostError) or (isinstance(error, MismatchError) and failure_origin != rank)


def _is_package_frame(frame: traceback.FrameSummary) -> bool:
    return frame.filename.startswith(_PACKAGE_DIRECTORY)
