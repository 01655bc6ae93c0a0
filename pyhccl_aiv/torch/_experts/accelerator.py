"""The experts on an NPU: `moe.TokenDispatcher` around PyTorch's operators, which autograd differentiates."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...moe import TokenDispatcher


def run_on_accelerator(
    dispatcher: TokenDispatcher,
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    clamp_limit: float | None,
) -> Tensor:
    """Computes what `moe.ExpertLayer` does, but in the widest dtype of `x` and the weights, or autocast's."""
    received = dispatcher.dispatch(*map(_flatten_tokens, (x, expert_ids, weights)))
    dtype = torch.promote_types(x.dtype, torch.promote_types(w_up.dtype, w_down.dtype))
    row_counts = received.tokens_per_expert.tolist()
    gate, up = _multiply_by_expert(received.tokens.to(dtype), row_counts, w_up.to(dtype)).chunk(2, 1)
    if clamp_limit is not None:
        # Not `clamp`, whose gradient at the limit differs between releases.
        limit = float(np.float32(clamp_limit))
        gate = gate.masked_fill(gate > limit, limit)
        up = up.masked_fill(up > limit, limit).masked_fill(up < -limit, -limit)
    outputs = _multiply_by_expert(torch.nn.functional.silu(gate) * up, row_counts, w_down.to(dtype))
    y: Tensor = dispatcher.combine(outputs.to(x.dtype), received.handle)
    return y.reshape(x.shape)


def _flatten_tokens(operand: Any) -> Any:
    """Leaves an invalid operand to the dispatcher, which raises on all ranks."""
    return operand.flatten(0, -2) if isinstance(operand, Tensor) and operand.dim() > 2 else operand


def _multiply_by_expert(rows: Tensor, row_counts: list[int], matrices: Tensor) -> Tensor:
    parts = zip(torch.split(rows, row_counts), matrices.unbind(), strict=True)
    return torch.cat([part @ matrix for part, matrix in parts])
