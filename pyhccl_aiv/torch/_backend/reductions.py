"""c10d's reduction operators, and the reductions that no kernel has: bitwise and sparse ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ..._core.call_descriptor import describe_call
from .buffers import CPU, get_input_buffer
from .described_gather import plan_described_gather
from .transport import Epilogue, Step, Transport

KERNEL_OPS = {
    "sum": dist.ReduceOp.SUM,
    "avg": dist.ReduceOp.AVG,
    "prod": dist.ReduceOp.PRODUCT,
    "max": dist.ReduceOp.MAX,
    "min": dist.ReduceOp.MIN,
}
BITWISE_OPS = {"band": dist.ReduceOp.BAND, "bor": dist.ReduceOp.BOR, "bxor": dist.ReduceOp.BXOR}

# The hash of a ReduceOp is its kind, and is the fastest way to read it.
KERNEL_OP_NAMES = {hash(dist.ReduceOp(op)): name for name, op in KERNEL_OPS.items()}
_OP_NAMES = KERNEL_OP_NAMES | {hash(dist.ReduceOp(op)): name for name, op in BITWISE_OPS.items()}

_UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
}


def resolve_op(x: Tensor, reduce_op: Any) -> tuple[Tensor, str]:
    """Returns the operand and the name of the reduction. `PREMUL_SUM` is the sum of a scaled copy of `x`."""
    kind = hash(reduce_op)
    if kind == dist.ReduceOp.PREMUL_SUM.value:
        return (x * float(reduce_op.factor)).to(x.dtype), "sum"
    if kind not in _OP_NAMES:
        raise ValueError(f"unsupported reduction operation {reduce_op.op}")
    op = _OP_NAMES[kind]
    if op in BITWISE_OPS and (x.is_floating_point() or x.is_complex()):
        raise TypeError(f"Cannot use ReduceOp.{op.upper()} with non-integral dtype {x.dtype}")
    if op == "avg" and x.dtype == torch.bool:
        raise TypeError("Cannot use ReduceOp.AVG with dtype torch.bool: convert the tensor first")
    return x, op


def reduce_rows(rows: Tensor, op: str) -> Tensor:
    """Reduces a CPU buffer over axis 0 as the kernels do: integers wrap, and NaN propagates. `avg` sums."""
    if rows.is_floating_point() and rows.itemsize < 4:  # NumPy has neither bfloat16 nor the 8-bit types.
        return reduce_rows(rows.float(), op).to(rows.dtype)
    array = rows.numpy()
    with np.errstate(all="ignore"):
        return torch.from_numpy(_UFUNCS[op].reduce(array, axis=0, dtype=array.dtype))


def plan_bitwise_reduction(
    transport: Transport, x: Tensor, op: str, counts: Sequence[int] | None, rank: int, epilogue: Epilogue
) -> Step:
    """Reduces the buffer `x`. With `counts`, `epilogue` gets only this rank's range of the result."""
    start, stop = (0, len(x)) if counts is None else (sum(counts[:rank]), sum(counts[: rank + 1]))
    descriptor = describe_call("bitwise reduction", op=op, dtype=x.dtype, count=len(x), counts=counts)
    dtype = x.dtype

    def reduce_payloads(payloads: list[Tensor]) -> None:
        rows = [payload.view(dtype)[start:stop] for payload in payloads]
        epilogue(reduce_rows(torch.stack(rows), op))

    return plan_described_gather(transport, rank, descriptor, [x], reduce_payloads)


def plan_sparse_all_reduce(transport: Transport, tensors: Sequence[Tensor], rank: int) -> Step:
    """Overwrites each of the sparse COO `tensors` with the coalesced sum of all of them on all ranks."""
    local = sum((tensor.detach() for tensor in tensors[1:]), tensors[0].detach()).to(CPU).coalesce()
    dtype, shape, sparse_dim = local.dtype, local.shape, local.sparse_dim()
    descriptor = describe_call("sparse all_reduce", dtype=dtype, shape=tuple(shape), sparse_dim=sparse_dim)
    # The values come first, as their alignment may exceed that of the indices.
    buffers = [get_input_buffer(part, CPU) for part in (local.values(), local.indices())]
    value_bytes = shape[sparse_dim:].numel() * dtype.itemsize

    def reduce_payloads(payloads: list[Tensor]) -> None:
        indices, values = [], []
        for payload in payloads:
            entry_count = len(payload) // max(1, value_bytes + sparse_dim * torch.int64.itemsize)
            boundary = entry_count * value_bytes
            values.append(payload[:boundary].view(dtype).view(entry_count, *shape[sparse_dim:]))
            indices.append(payload[boundary:].clone().view(torch.int64).view(sparse_dim, entry_count))
        for tensor in tensors:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                total = torch.sparse_coo_tensor(
                    torch.cat(indices, 1), torch.cat(values), shape, device=CPU, check_invariants=False
                )
                tensor.copy_(total.coalesce())

    return plan_described_gather(transport, rank, descriptor, buffers, reduce_payloads)
