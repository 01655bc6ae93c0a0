"""A differentiable `all_to_all_v` on any kind of group."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._communicator import Communicator
from .._core.validation import validate_integers
from ._backend import get_communicator, reject_call
from ._groups import Group, resolve_group

type Counts = Sequence[int] | Tensor


def all_to_all_v(
    x: Tensor, send_counts: Counts, recv_counts: Counts | None = None, *, group: Group = None
) -> Tensor:
    """Sends consecutive rows of `x` to each rank. The backward pass returns their gradients.

    Every rank must call it, and must run its backward pass if any rank does.

    Args:
        x: A tensor of shape [rows, ...]. Rows past `sum(send_counts)` are not sent, and get a zero gradient.
        send_counts: The number of rows for each rank.
        recv_counts: The number of rows from each rank. If omitted, the ranks exchange their counts first.
        group: A process group of any backend, a 1-D `DeviceMesh` or a `Communicator`. The default is
            PyTorch's default group, or else the communicator of `pyhccl_aiv.init`.

    Returns:
        The rows from each rank, in rank order, of shape [sum(recv_counts), ...].

    Raises:
        TypeError: If `x` is not a tensor, or a count is not an integer.
        ValueError: If `x` is a scalar or has too few rows, or there is not one count >= 0 for each rank.
    """
    resolved = resolve_group(group)
    device = x.device if isinstance(x, Tensor) else torch.device("cpu")
    if not isinstance(resolved, Communicator):
        resolved = get_communicator(resolved, device) or resolved
    try:
        sent, received = _copy_counts(send_counts), None if recv_counts is None else _copy_counts(recv_counts)
        _validate_input(x)
        if not isinstance(resolved, Communicator):
            _validate_counts(len(x), sent, received, resolved.size())
    except (TypeError, ValueError) as error:
        reject_call(resolved, error, device=device)
    if isinstance(resolved, Communicator):
        return resolved.all_to_all_v(x, sent, received)
    if received is None:
        received = _exchange_counts(resolved, sent, x.device)
    rows: Tensor = _AllToAllV.apply(x, sent, received, resolved)
    return rows


class _AllToAllV(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, send_counts: list[int], recv_counts: list[int], group: dist.ProcessGroup
    ) -> Tensor:
        ctx.reverse_arguments, ctx.shape = (recv_counts, send_counts, group), x.shape
        out = x.new_empty((sum(recv_counts), *x.shape[1:]))
        dist.all_to_all_single(out, x[: sum(send_counts)].contiguous(), recv_counts, send_counts, group=group)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        dx = _AllToAllV.apply(gradient, *ctx.reverse_arguments)
        if unsent_count := ctx.shape[0] - len(dx):
            dx = torch.cat([dx, dx.new_zeros((unsent_count, *ctx.shape[1:]))])
        return dx, None, None, None


def _validate_input(x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, not a {type(x).__name__}")
    if not x.dim():
        raise ValueError("x must have an axis of rows, but it is a scalar")


def _validate_counts(row_count: int, sent: list[int], received: list[int] | None, size: int) -> None:
    """Gloo would send some invalid counts, and lose its connections."""
    for name, counts in (("send_counts", sent), ("recv_counts", received)):
        if counts is not None and len(counts) != size:
            raise ValueError(f"{name} has {len(counts)} entries, but there are {size} ranks")
        validate_integers(name, counts or ())
    if sum(sent) > row_count:
        raise ValueError(f"send_counts need {sum(sent)} rows, but x has only {row_count}")


def _exchange_counts(group: dist.ProcessGroup, send_counts: list[int], device: torch.device) -> list[int]:
    sent = torch.tensor(send_counts, device=device)
    dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
    return received.tolist()


def _copy_counts(counts: Any) -> list[int]:
    """The caller may reuse its counts before the backward pass."""
    entries = counts.tolist() if hasattr(counts, "tolist") else counts
    return [count.tolist() if isinstance(count, Tensor) else count for count in entries]  # type: ignore[misc]
