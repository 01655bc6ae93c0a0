"""The reduction of the experts' gradients under data parallelism.

The backward pass gives an expert the sum over the losses of its group's ranks. DDP and FSDP2 give every
other parameter the mean over their ranks, so under them the sum is reduced over any replicas and divided.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._compat.data_parallel import get_fsdp_groups, get_fsdp_modules
from .sharding import ExpertSharding, get_local


class GradientReduction(NamedTuple):
    """Sums a gradient over `replica_group`, the ranks that own the same experts, and divides it."""

    divisor: float = 1
    replica_group: dist.ProcessGroup | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> GradientReduction:
        return self

    def reduce_in_place(self, gradient: Tensor) -> None:
        if self.divisor != 1:
            gradient.div_(self.divisor)
        if self.replica_group is not None:
            dist.all_reduce(gradient, group=self.replica_group)

    @torch.no_grad()
    def synchronize_replicas(self, experts: nn.Module) -> None:
        """Broadcasts the weights of the first replica. Equal gradients would never remove a difference."""
        if self.replica_group is not None:
            for parameter in experts.parameters():
                dist.broadcast(get_local(parameter), group=self.replica_group, group_src=0)


def create_mean_reduction(sharding: ExpertSharding, groups: Sequence[dist.ProcessGroup]) -> GradientReduction:
    """Returns the mean over the data-parallel ranks, the product of `groups`. They all must call it."""
    shard_by_rank = {dist.get_rank(): sharding.rank}
    for group in groups:
        gathered: list[Any] = [None] * group.size()
        dist.all_gather_object(gathered, shard_by_rank, group)
        shard_by_rank = {rank: shard for entries in gathered for rank, shard in entries.items()}
    replica_counts = Counter(shard_by_rank.values())
    if len(set(replica_counts.values())) > 1:
        raise ValueError(
            f"the data-parallel ranks {sorted(shard_by_rank)} must hold each shard of the experts equally "
            f"often, but the counts by shard are {dict(replica_counts)}"
        )
    replicas = sorted(rank for rank, shard in shard_by_rank.items() if shard == sharding.rank)
    replica_group = _get_replica_group(replicas, groups) if len(replicas) > 1 else None
    return GradientReduction(sharding.size * len(replicas), replica_group)


# By default group, so that a job that initializes again does not find destroyed groups.
_replica_groups: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], dist.ProcessGroup]] = (
    weakref.WeakKeyDictionary()
)


def _get_replica_group(replicas: list[int], groups: Sequence[dist.ProcessGroup]) -> dist.ProcessGroup:
    for group in groups:
        if sorted(dist.get_process_group_ranks(group)) == replicas:
            return group
    created = _replica_groups.setdefault(dist.group.WORLD, {})
    if tuple(replicas) not in created:
        backend = dist.get_backend(groups[0])
        new_group = dist.new_group(replicas, backend=backend, use_local_synchronization=True)
        created[tuple(replicas)] = cast(dist.ProcessGroup, new_group)
    return created[tuple(replicas)]


class FSDPTracker:
    """Finds out how FSDP2 treats the model that contains a module. `fully_shard` notifies no submodule."""

    def __init__(self) -> None:
        self._module_ids: list[int] = []
        self._dense_module: nn.Module | None = None
        self._reduction: GradientReduction | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> FSDPTracker:
        return FSDPTracker()

    def get_reduction(self, experts: nn.Module, sharding: ExpertSharding) -> GradientReduction | None:
        """Returns None outside FSDP2. The first call under FSDP2 is a collective over its mesh."""
        modules = get_fsdp_modules()
        if (module_ids := list(map(id, modules))) != self._module_ids:
            self._inspect_model(experts, sharding, modules)
            self._module_ids = module_ids
        if self._reduction is None:
            return None
        # A divide factor may change at any step.
        if experts in modules and (expert_groups := get_fsdp_groups(experts)):
            return self._reduction if expert_groups[0].divide_factor is None else GradientReduction()
        factor = get_fsdp_groups(self._dense_module)[0].divide_factor if self._dense_module else None
        return self._reduction if factor is None else self._reduction._replace(divisor=factor)

    def _inspect_model(self, experts: nn.Module, sharding: ExpertSharding, modules: list[nn.Module]) -> None:
        ancestors = [module for module in modules if experts in module.modules()]
        if not ancestors:
            return
        # Of the modules with the largest mesh, the nearest ancestor is preferred.
        candidates = [*ancestors, *(module for module in ancestors[-1].modules() if module in modules)]
        meshes = {module: groups[0].mesh for module in candidates if (groups := get_fsdp_groups(module))}
        expert_mesh = meshes.pop(experts, None)
        dense_module = max(meshes, key=lambda module: meshes[module].size(), default=None)
        if self._reduction is not None and dense_module is self._dense_module:
            return  # Another model was sharded or freed, which need not happen on all ranks at once.
        dense_mesh = None if dense_module is None else meshes[dense_module]
        if expert_mesh is None:
            self._reduction = create_mean_reduction(
                sharding, dense_mesh.get_all_groups() if dense_mesh else []
            )
            self._reduction.synchronize_replicas(experts)
        elif dense_mesh and dense_mesh.size() > sharding.size * expert_mesh.size():
            raise ValueError(
                f"fully_shard reduces the model over {dense_mesh.size()} ranks, but the experts only over "
                f"{expert_mesh.size()} groups of {sharding.size}: give fully_shard(experts) a mesh with all "
                "ranks that own the same experts"
            )
        else:
            self._reduction = GradientReduction(sharding.size)  # FSDP2 averages over the replicas.
        self._dense_module = dense_module


class ScalingCheck:
    """Detects, at the first optimizer step, that a program which must divide a gradient has not done so.

    It samples one element of the undivided gradient. A version counter would miss hooks and `.data`.
    """

    def __init__(self, rank_count: int) -> None:
        self._rank_count = rank_count
        self._sample: tuple[int, float] | None = None
        self._has_passed = False

    def record(self, parameter: Tensor, gradient: Tensor) -> None:
        """Takes the local `gradient` that autograd is about to accumulate into `parameter.grad`."""
        if self._has_passed:
            return
        index = int(gradient.abs().argmax())
        value = gradient.flatten()[index]
        previous = 0 if parameter.grad is None else get_local(parameter.grad).flatten()[index]
        undivided, divided = previous + value, previous + value / self._rank_count
        is_distinct = undivided.isfinite() and undivided != 0 and undivided != divided
        self._sample = (index, float(undivided)) if is_distinct else None

    def validate(self, parameter: Tensor) -> None:
        """Raises RuntimeError if `parameter.grad` still holds the sampled value."""
        if self._sample is None or parameter.grad is None:
            return
        index, undivided = self._sample
        # A slice, because FSDP2 may have left this rank a smaller part of the gradient.
        if get_local(parameter.grad).flatten()[index : index + 1].tolist() == [undivided]:
            raise RuntimeError(
                "after MoEExperts.exclude_from_ddp(model) the gradients of the experts are a sum over "
                f"{self._rank_count} ranks, but those of the other parameters are a mean: divide w_up.grad "
                "and w_down.grad by the number of ranks after backward(), or, on a process group, remove the "
                "call to exclude_from_ddp"
            )
        self._sample, self._has_passed = None, True


class ProcessGradient(torch.autograd.Function):
    """The identity on the local shard of a parameter. It calls `process` to modify the gradient in place."""

    @staticmethod
    def forward(
        ctx: Any, local: Tensor, parameters: list[Tensor], process: Callable[[Tensor], None]
    ) -> Tensor:
        # Saved for their version counters: an in-place operator on a DTensor does not bump that of its shard.
        # They come in a list so that autograd does not take them for inputs.
        ctx.save_for_backward(*parameters)
        ctx.process = process
        return local.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise RuntimeError("MoEExperts has no second derivative, so it cannot run with create_graph=True")
        _ = ctx.saved_tensors  # Raises if a parameter was modified after the forward pass.
        ctx.process(gradient := gradient.contiguous())
        return gradient, None, None
