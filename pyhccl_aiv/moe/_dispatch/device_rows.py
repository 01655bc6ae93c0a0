"""The row passes of a routing for NPU tensors, as PyTorch operators. Importing it imports PyTorch.

The indices come from the native permutations, and sums have the same order and rounding as on the host.
"""

import numpy as np
import torch
from torch import Tensor

from ..._native.moe import Permutation, TokenRouting
from .transport import Transport


class _DevicePermutation:
    def __init__(self, permutation: Permutation, device: torch.device) -> None:
        row_indices = permutation.get_row_indices()
        self._token_count = len(row_indices)
        slots, tokens = np.nonzero(row_indices.T >= 0)
        rows = row_indices[tokens, slots]
        source_tokens = np.full(permutation.get_group_sizes().sum(), -1)
        source_tokens[rows] = tokens
        slot_ends = np.bincount(slots).cumsum()[:-1]
        parts = [source_tokens.clip(0), np.flatnonzero(source_tokens < 0)]
        parts += np.split(tokens, slot_ends) + np.split(rows, slot_ends)
        uploaded = torch.from_numpy(np.concatenate(parts)).to(device)
        lengths = [len(part) for part in parts]
        self._source_tokens, self.padding_rows, *by_slot = uploaded.split_with_sizes(lengths)
        self._slots = list(zip(by_slot[: len(by_slot) // 2], by_slot[len(by_slot) // 2 :], strict=True))

    def permute(self, tokens: Tensor) -> Tensor:
        rows = tokens.index_select(0, self._source_tokens)
        return rows.index_fill_(0, self.padding_rows, 0) if len(self.padding_rows) else rows

    def unpermute(self, rows: Tensor, weights: Tensor | None) -> Tensor:
        """Adds one slot at a time. A slot has each token at most once, so the sums are deterministic."""
        dtype = _get_compute_type(rows)
        sums = rows.new_zeros((self._token_count, rows.shape[1]), dtype=dtype)
        for token_indices, row_indices in self._slots:
            terms = rows.index_select(0, row_indices).to(dtype)
            if weights is not None:
                terms = terms * weights.index_select(0, row_indices).to(dtype).unsqueeze(1)
            sums.index_add_(0, token_indices, terms)
        return sums.to(rows.dtype)


class DeviceRouting:
    """The indices of a routing whose first dispatch has completed, on one device."""

    def __init__(self, routing: TokenRouting, transport: Transport, device: torch.device) -> None:
        rank_permutation = routing.get_rank_permutation()
        self._transport = transport
        self._send_counts: list[int] = rank_permutation.get_group_sizes().tolist()
        self._recv_counts: list[int] = routing.get_receive_counts().tolist()
        self._to_ranks = _DevicePermutation(rank_permutation, device)
        self._to_experts = _DevicePermutation(routing.get_expert_permutation(), device)

    def send_tokens(self, x: Tensor) -> Tensor:
        x = x.detach()
        tokens = x.view(torch.int8) if x.element_size() == 1 else x  # Few operators support fp8.
        received = self._exchange(self._to_ranks.permute(tokens), self._send_counts, self._recv_counts)
        return self._to_experts.permute(received).view(x.dtype)

    def send_gradients(
        self, dy: Tensor, weights: Tensor, rows: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the gradients of `rows` and, if those are given, of `weights`."""
        dtype, padding_rows = _get_compute_type(dy), self._to_experts.padding_rows
        gradients = self.send_tokens(dy).to(dtype)
        row_gradients = (gradients * weights.to(dy.device).to(dtype).unsqueeze(1)).to(dy.dtype)
        if rows is None:
            return row_gradients, None
        products = (gradients * rows.to(dtype)).sum(1).index_fill_(0, padding_rows, 0)
        return row_gradients, products.to(weights.dtype).to(weights.device)

    def return_sums(self, rows: Tensor, weights: Tensor | None) -> Tensor:
        weights = None if weights is None else weights.detach().to(rows.device)
        partial_sums = self._to_experts.unpermute(rows.detach(), weights)
        returned = self._exchange(partial_sums, self._recv_counts, self._send_counts)
        return self._to_ranks.unpermute(returned, None)

    def _exchange(self, rows: Tensor, send_counts: list[int], recv_counts: list[int]) -> Tensor:
        if rows.shape[1] == 0:
            return rows.new_empty((sum(recv_counts), 0))
        received: Tensor = self._transport.exchange_tensor_rows(rows, send_counts, recv_counts)
        return received


def _get_compute_type(rows: Tensor) -> torch.dtype:
    return torch.float64 if rows.dtype == torch.float64 else torch.float32
