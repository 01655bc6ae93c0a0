"""What a process needs in order to create a communicator with the other ranks of its job."""

from __future__ import annotations

import atexit
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from .import_hooks import call_after_import
from .rendezvous import create_token, exchange_control_block

if TYPE_CHECKING:
    from .._communicator import Communicator, Options


@dataclass
class BootstrapInfo:
    rank: int
    size: int
    token: str  # The secret that names the job's rendezvous.
    host_ranks: Sequence[int]
    has_exited: Callable[[int], bool]  # Takes a rank on this host.
    default_options: Mapping[str, Any] = field(default_factory=dict)  # Those given to the launcher.
    # Takes this rank's part and `timeout=` in seconds, and returns every rank's part.
    gather_across_hosts: Callable[..., list[bytes]] | None = None
    generation: int = 0  # Counts the communicators created, so that each has a rendezvous of its own.

    @classmethod
    def for_single_rank(cls) -> Self:
        return cls(0, 1, create_token(), [0], lambda rank: False)

    def connect(self, options: Options, join_timeout: float) -> Communicator:
        from .._communicator import connect

        options.validate_size(self.size)
        name = f"{self.token}/{self.generation}"
        control_block = exchange_control_block(
            name, self.rank, self.host_ranks, join_timeout, self.has_exited
        )
        self.generation += 1
        if self.gather_across_hosts is None:
            return connect(control_block, self.rank, self.size, options)
        gather = partial(self.gather_across_hosts, timeout=options.settings.timeout)
        return connect(
            control_block,
            self.rank,
            self.size,
            options,
            host_ranks=self.host_ranks,
            gather_across_hosts=gather,
        )


def close_communicators(runtime: str | None = None) -> None:
    """Finishes the queued calls of this process's communicators and closes them, as at exit.

    If `runtime` is given, the communicators on the other runtime stay open.
    """
    from .._communicator import close_all

    close_all(runtime)


# torch_npu's exit handler destroys its streams and finalizes ACL. Handlers run in reverse order, so the one
# that closes the communicators on CANN must be registered after it.
call_after_import("torch_npu", lambda _: atexit.register(close_communicators, "cann"))
