"""The expert-parallel implementation "aiv" of transformers, on `moe.TokenDispatcher`."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..moe import TokenDispatcher


def register_ep_implementation() -> None:
    """Lets transformers load a model with `DistributedConfig(ep_implementation="aiv")`.

    The model keeps its own experts, and `moe.TokenDispatcher` moves their tokens. It works on any backend.

    Raises:
        ImportError: If transformers is missing, or is too old to have `EPImplementationInterface`.
    """
    from transformers.distributed.expert_parallel import EPImplementation, EPImplementationInterface

    implementation = type("AivEP", (_DispatcherImplementation, EPImplementation), {})
    EPImplementationInterface.register("aiv", implementation)


class _DispatcherImplementation:
    """Gets its base class when it is registered, because transformers is optional and slow to import."""

    def __init__(self, experts: nn.Module, ep_mesh: dist.DeviceMesh, tp_mesh: dist.DeviceMesh) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)  # type: ignore[call-arg]
        self._run_experts, self._tp_mesh = experts.forward, tp_mesh
        local_count: int = experts.num_experts  # type: ignore[assignment]
        self._dispatcher = TokenDispatcher(ep_mesh.get_group(), local_count * ep_mesh.size())

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self._tp_mesh.size() == 1:
            return self._compute_outputs(hidden_states, top_k_index, top_k_weights)
        from torch.distributed.tensor import DTensor, Shard

        # The ranks of a tensor-parallel group hold the same tokens, so each dispatches its own part.
        operands = (
            DTensor.from_local(each, self._tp_mesh) for each in (hidden_states, top_k_index, top_k_weights)
        )
        local = self._compute_outputs(
            *(each.redistribute(placements=[Shard(0)]).to_local() for each in operands)
        )
        shape = hidden_states.shape
        return DTensor.from_local(
            local, self._tp_mesh, [Shard(0)], shape=shape, stride=(shape[1], 1)
        ).full_tensor()

    def _compute_outputs(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        received = self._dispatcher.dispatch(x, expert_ids, weights)
        rows, row_count = received.tokens, len(received.tokens)
        local_ids = torch.repeat_interleave(received.tokens_per_expert, output_size=row_count)
        if not row_count:  # The experts must still join the graph, or this rank would skip its backward pass.
            rows, local_ids = nn.functional.pad(rows, (0, 0, 0, 1)), local_ids.new_zeros(1)
        outputs = self._run_experts(rows, local_ids[:, None], rows.new_ones(len(rows), 1))
        y: Tensor = self._dispatcher.combine(outputs[:row_count], received.handle)
        return y
