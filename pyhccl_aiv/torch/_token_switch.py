"""PyTorch's `TokenSwitch` on `moe.TokenDispatcher`. The private methods are the interface's abstract ones."""

from typing import Any

import torch
from torch import Tensor

from .._core.validation import validate_integer
from ..moe import TokenDispatcher
from ._compat.token_switch import Routing, TokenSwitch
from ._groups import Group, resolve_group


class TokenSwitchAIV(TokenSwitch):
    """An implementation of `torch.distributed._token_switch.TokenSwitch` for CPU and NPU tensors.

    `dispatch` and `combine` are inherited. They copy the received rows into buffers of a fixed size, which
    `moe.TokenDispatcher` avoids. A buffer with too few rows raises ValueError on its rank.

    Args:
        group: A process group of any backend, a 1-D `DeviceMesh` or a `Communicator`. None selects PyTorch's
            default group, or else the communicator of `pyhccl_aiv.init`.
        num_experts: The number of experts over all ranks, a multiple of the group's size.
        max_recv_tokens_per_rank: The most tokens that a rank receives in the flat layout.
        max_top_k: The most experts that a token selects, if known. It lowers
            `max_expert_major_slots_per_rank`, and so the memory of the backward pass.

    Raises:
        ImportError: If PyTorch has no `TokenSwitch`.
        TypeError: If an argument has the wrong type.
        ValueError: If a number is out of range.
    """

    def __init__(
        self, group: Group, num_experts: int, max_recv_tokens_per_rank: int, *, max_top_k: int | None = None
    ) -> None:
        super().__init__()
        self._dispatcher = TokenDispatcher(resolve_group(group), num_experts)
        self._max_tokens = validate_integer("max_recv_tokens_per_rank", max_recv_tokens_per_rank)
        top_k = num_experts if max_top_k is None else validate_integer("max_top_k", max_top_k, 1)
        self._max_slots = self._max_tokens * min(top_k, len(self._dispatcher.local_experts))

    @property
    def max_recv_tokens_per_rank(self) -> int:
        """The number of rows of a full dispatch output in the flat layout."""
        return self._max_tokens

    @property
    def max_expert_major_slots_per_rank(self) -> int:
        """The number of rows of a full dispatch output in the expert-major layout."""
        return self._max_slots

    def create_routing(
        self, topk_idx: Tensor, per_expert_token_counts: Tensor | None = None, *, layout: str
    ) -> Routing:
        """Exchanges the expert indices, and fixes the receive slots. Every rank must call it.

        Args:
            topk_idx: Global expert indices, integers of shape [T, K]. -1 selects no expert.
            per_expert_token_counts: If given, a tensor of shape [num_experts / ranks] that receives the
                number of tokens of each local expert.
            layout: "flat" or "expert_major".

        Returns:
            The routing for any number of calls of `dispatch` and `combine`.

        Raises:
            ValueError: On every rank, if an index or `layout` is invalid on any.
        """
        empty_rows = torch.empty(*topk_idx.shape[:1], 0, device=topk_idx.device)
        result = self._dispatcher.dispatch(empty_rows, topk_idx, layout=layout)  # type: ignore[call-overload]
        if per_expert_token_counts is not None:
            per_expert_token_counts.copy_(result.tokens_per_expert)
        return Routing(result, topk_idx, layout)

    def _alloc_dispatch_outputs(
        self, routing: Routing, tokens: Tensor, topk_weights: Tensor, max_recv_tokens: int, H: int, K: int
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        out_tokens = tokens.new_zeros(max_recv_tokens, H)
        if routing.layout == "expert_major":
            return out_tokens, topk_weights.new_zeros(max_recv_tokens), None
        expert_ids = tokens.new_full((max_recv_tokens, K), -1, dtype=torch.int64)
        return out_tokens, topk_weights.new_zeros(max_recv_tokens, K), expert_ids

    @torch.no_grad()
    def _dispatch(
        self,
        routing: Any,
        tokens: Tensor,
        topk_weights: Tensor | None,
        out_tokens: Tensor,
        out_topk_weights: Tensor | None,
        out_topk_idx: Tensor | None,
    ) -> None:
        result = self._dispatcher.dispatch(tokens, weights=topk_weights, handle=routing.handle.handle)
        outputs = out_tokens, out_topk_weights, out_topk_idx
        for out, rows in zip(outputs, (result.tokens, result.weights, result.expert_ids), strict=True):
            if out is not None and rows is not None:
                if len(out) < len(rows):
                    raise ValueError(
                        f"this rank receives {len(rows)} rows, but an output has only {len(out)}"
                    )
                out[: len(rows)] = rows

    @torch.no_grad()
    def _combine(self, routing: Any, expert_tokens: Tensor, out_tokens: Tensor) -> None:
        rows = expert_tokens[: len(routing.handle.tokens)]
        self._dispatcher.combine(rows, routing.handle.handle, weighted=False, out=out_tokens)

    def _combine_backward(self, routing: Routing, grad_tokens: Tensor, out_expert_grads: Tensor) -> None:
        self._dispatch(routing, grad_tokens, None, out_expert_grads, None, None)

    @torch.no_grad()
    def _dispatch_backward(
        self,
        routing: Any,
        grad_recv_tokens: Tensor,
        grad_recv_topk_weights: Tensor,
        out_token_grads: Tensor,
        out_topk_weight_grads: Tensor,
    ) -> None:
        row_count = len(routing.handle.tokens)
        token_grads, weight_grads = self._dispatcher._dispatch_backward(
            routing.handle.handle, grad_recv_tokens[:row_count], grad_recv_topk_weights[:row_count]
        )
        out_token_grads.copy_(token_grads)
        out_topk_weight_grads.copy_(weight_grads)
