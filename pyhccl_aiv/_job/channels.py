"""The start-up all-gather of a job that another launcher started: through torchrun's store, or MPI."""

import atexit
import os
import sys
import threading
from abc import ABC, abstractmethod
from array import array
from datetime import timedelta
from itertools import accumulate
from typing import Any

from ..errors import HcclError, PeerLostError
from .bootstrap_info import close_communicators
from .waiting import LOADING_SECONDS, create_join_timeout, format_ranks, poll_with_backoff


class Channel(ABC):
    package: str  # What the constructor imports.
    rank: int
    size: int

    @abstractmethod
    def __init__(self, timeout: float) -> None: ...

    @abstractmethod
    def all_gather(self, part: bytes, timeout: float) -> list[bytes]:
        """Returns every rank's `part`, in rank order."""

    @abstractmethod
    def fail_at_exit(self) -> None:
        """Ensures that the launcher ends the job when this process exits."""


class StoreChannel(Channel):
    package = "PyTorch"

    def __init__(self, timeout: float) -> None:
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if unset := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
            raise HcclError(
                f"RANK and WORLD_SIZE are set, but not {' and '.join(unset)}. "
                "Start the job with torchrun or `pyhccl-aiv run`, or unset them to run as a single rank."
            )
        import torch.distributed as dist

        self._is_server = self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        # torchrun's store outlives the ranks that it restarts.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"pyhccl_aiv/init/{attempt}", self._open_store(timeout))
        self._round = 0

    def _open_store(self, timeout: float) -> Any:
        import torch.distributed as dist

        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        results: list[Any] = []

        def open_store() -> None:
            limit = timedelta(seconds=timeout + 1)
            try:
                results.append(
                    dist.TCPStore(
                        address, port, None, self._is_server, limit, wait_for_workers=False, multi_tenant=True
                    )
                )
            except Exception as error:
                results.append(error)

        # Connecting ignores Ctrl-C and overruns its own timeout.
        threading.Thread(target=open_store, daemon=True).start()
        for _ in poll_with_backoff(timeout):
            if results and isinstance(results[0], Exception):
                raise HcclError(f"rank {self.rank}: cannot open the store at {address}:{port}: {results[0]}")
            if results:
                return results[0]
        raise create_join_timeout(f"the store at {address}:{port}", timeout, self.rank)

    def all_gather(self, part: bytes, timeout: float) -> list[bytes]:
        import torch.distributed as dist

        keys = [f"{self._round}/{rank}" for rank in range(self.size)]
        try:
            self._store.set(keys[self.rank], part)  # type: ignore[arg-type]
            for _ in poll_with_backoff(timeout):
                if self._store.check(keys):
                    break
            if missing := [rank for rank, key in enumerate(keys) if not self._store.check([key])]:
                raise create_join_timeout(format_ranks(missing), timeout, self.rank)
            parts = self._store.multi_get(keys)
            self._finish_round(timeout)
            return parts
        except dist.DistError as error:
            raise PeerLostError(
                f"rank {self.rank}: lost the connection to the job's store: {error}"
            ) from error

    def _finish_round(self, timeout: float) -> None:
        """The rank that hosts the store waits until all ranks have read, as it may exit next."""
        readers = f"{self._round}/readers"
        self._round += 1
        self._store.add(readers, 1)
        for _ in poll_with_backoff(timeout):
            if not self._is_server or self._store.add(readers, 0) == self.size:
                return

    def fail_at_exit(self) -> None:
        """torchrun sees the exit status."""


class MpiChannel(Channel):
    package = "mpi4py"

    def __init__(self, timeout: float) -> None:
        self._has_failed = False
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi is None:
            import mpi4py

            # mpi4py would also finalize in a forked child, which hangs and breaks the parent's connection to
            # the launcher. `python -m mpi4py` keeps that duty, as it aborts instead after `sys.exit(1)`.
            takes_over_finalization = mpi4py.rc.finalize is None and "mpi4py.run" not in sys.modules
            if takes_over_finalization:
                mpi4py.rc.finalize = False
            mpi = _wait_for_every_rank_to_start_mpi(timeout)
            if takes_over_finalization:
                atexit.register(self._finalize, mpi, os.getpid())
        self._world = mpi.COMM_WORLD
        self.rank, self.size = self._world.rank, self._world.size
        self._pending_requests: list[Any] = []  # MPI cannot cancel a collective, so its buffers must live on.

    def all_gather(self, part: bytes, timeout: float) -> list[bytes]:
        lengths = array("i", [0] * self.size)
        self._wait_for_request(self._world.Iallgather(array("i", [len(part)]), lengths), timeout)
        parts = bytearray(sum(lengths))
        self._wait_for_request(self._world.Iallgatherv(part, [parts, list(lengths)]), timeout)
        ends = accumulate(lengths)
        return [bytes(parts[end - length : end]) for end, length in zip(ends, lengths, strict=True)]

    def _wait_for_request(self, request: Any, timeout: float) -> None:
        self._pending_requests.append(request)
        if not any(request.Test() for _ in poll_with_backoff(timeout)):
            self.fail_at_exit()
            raise create_join_timeout("the other MPI ranks", timeout, self.rank)
        self._pending_requests.pop()

    def fail_at_exit(self) -> None:
        """Otherwise MPI_Finalize would wait for ranks that may be waiting for this one."""
        from mpi4py.run import set_abort_status

        self._has_failed = True
        set_abort_status(1)

    def _finalize(self, mpi: Any, pid: int) -> None:
        if os.getpid() == pid and not self._has_failed and not mpi.Is_finalized():
            # MPI_Finalize waits for every rank, so a peer in a collective must first see this rank close.
            close_communicators()
            mpi.Finalize()


def _wait_for_every_rank_to_start_mpi(timeout: float) -> Any:
    import faulthandler

    # MPI_Init waits for every rank with the GIL held, so only ending the process can end that wait.
    # The traceback that is then printed includes this function's name.
    faulthandler.dump_traceback_later(max(timeout, LOADING_SECONDS), exit=True, file=2)
    try:
        from mpi4py import MPI
    except RuntimeError as error:  # mpi4py found no MPI library.
        raise ImportError(str(error)) from error
    finally:
        faulthandler.cancel_dump_traceback_later()
    return MPI
