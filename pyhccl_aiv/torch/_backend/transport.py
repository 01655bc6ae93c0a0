"""The interface between the planner and the code that moves data."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

from torch import Tensor

from ..._communicator import Communicator


class PendingCall(Protocol):
    """A call that was started with `async_op=True`."""

    def wait(self) -> Any: ...
    def is_completed(self) -> bool: ...


class Transport(Protocol):
    """The collectives of a `Communicator`, on contiguous 1-D tensors. Counts are in elements."""

    def all_reduce(self, x: Tensor, op: str, *, out: Tensor, async_op: bool) -> Any: ...
    def reduce_scatter(self, x: Tensor, op: str, *, out: Tensor, async_op: bool) -> Any: ...
    def reduce_scatter_v(
        self, x: Tensor, counts: Sequence[int], op: str, *, out: Tensor, async_op: bool
    ) -> Any: ...
    def broadcast(self, x: Tensor, root: int, *, async_op: bool) -> Any: ...
    def all_gather(self, x: Tensor, *, out: Tensor, async_op: bool) -> Any: ...
    def all_gather_v(
        self, x: Tensor, counts: Sequence[int] | None, *, out: Tensor | None = None, async_op: bool
    ) -> Any: ...
    def all_to_all_v(
        self,
        x: Tensor,
        send_counts: Sequence[int],
        recv_counts: Sequence[int],
        *,
        out: Tensor,
        async_op: bool,
    ) -> Any: ...
    def barrier(self, *, async_op: bool) -> Any: ...


def get_transport(communicator: Communicator) -> Transport:
    """Returns the collectives of `communicator` that take any tensor as 1-D, and bypass autograd."""
    return cast("Transport", communicator._flat)


type Epilogue = Callable[[Any], None]
"""Takes the result of a collective, and writes it to the caller's tensors."""


class Step(NamedTuple):
    """One collective of a `Transport`."""

    collective: Callable[..., Any]
    arguments: tuple[Any, ...]
    out: Tensor | None = None
    epilogue: Epilogue | None = None

    def start(self, async_op: bool) -> Any:
        if self.out is None:
            return self.collective(*self.arguments, async_op=async_op)
        return self.collective(*self.arguments, out=self.out, async_op=async_op)

    def run(self) -> None:
        result = self.start(False)
        if self.epilogue:
            self.epilogue(result)
