"""`moe.ExpertLayer` as a PyTorch module."""

from __future__ import annotations

from typing import Self

import torch
from torch import Tensor, nn

from ..._core.validation import validate_integer
from ...moe._execution.operands import validate_expert_weights
from ...moe._graphs.tasks import encode_clamp_limit
from .._groups import Group
from .computation import ExpertComputation
from .hooks import install_hooks
from .parameters import ExpertParameters, find_experts
from .sharding import ExpertSharding, get_local


class MoEExperts(ExpertParameters):
    """SwiGLU experts that are sharded over the ranks of a group (expert parallelism).

    An expert computes `(silu(gate) * up) @ w_down`, where `[gate | up] = x @ w_up`. With L experts on each
    rank, expert g is local expert `g % L` of rank `g // L`.

    The gradient of an expert is the sum over the losses of the group's ranks. Under `DistributedDataParallel`
    or `fully_shard` it is their mean, also over any replicas of the group, as for every other parameter.

    Args:
        hidden_size: H, the width of a token.
        intermediate_size: I, the width of `gate` and of `up`.
        num_experts: E, the number of experts over all ranks. It must be a multiple of the group's size.
        group: A process group of any backend, a 1-D `DeviceMesh` or a `Communicator`. The default is
            PyTorch's default group, or else the communicator of `pyhccl_aiv.init`.
        clamp_limit: If given, `gate` is clamped to at most this value and `up` to at most this magnitude. It
            is rounded to float32. A value that equals the limit keeps its gradient, and one beyond it has a
            zero gradient, whichever rule `torch.clamp` follows.
        dtype: The dtype of the weights: float32, float64, float16 or bfloat16.
        device: The device of the weights. On "meta" they are not initialized.

    Attributes:
        w_up: A DTensor of shape [E, H, 2I] with the placement `Shard(0)`. On a `Communicator` it is a plain
            tensor of shape [L, H, 2I].
        w_down: Likewise, of shape [E, I, H] or [L, I, H].
        num_experts: E.
        local_experts: The `range` of the experts that this rank owns.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If a size or `clamp_limit` is out of range, or a mesh has several dimensions.
        RuntimeError: If `group` is None and there is no default group.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        group: Group = None,
        *,
        clamp_limit: float | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        hidden_size = validate_integer("hidden_size", hidden_size, 1)
        intermediate_size = validate_integer("intermediate_size", intermediate_size, 1)
        encode_clamp_limit(clamp_limit)
        template = torch.empty(0, dtype=dtype, device=device)
        sharding = ExpertSharding(num_experts, group, template.device)
        local_count = len(sharding.local_experts)
        super().__init__(
            sharding,
            template.new_empty(local_count, hidden_size, 2 * intermediate_size),
            template.new_empty(local_count, intermediate_size, hidden_size),
        )
        self.num_experts, self.local_experts = sharding.num_experts, sharding.local_experts
        self._computation = ExpertComputation(sharding, clamp_limit)
        install_hooks(uses_dtensors=sharding.mesh is not None)
        self.reset_parameters()

    @classmethod
    def from_weights(
        cls, w_up: Tensor, w_down: Tensor, group: Group = None, *, clamp_limit: float | None = None
    ) -> Self:
        """Creates the module from the weights of all experts, of which it copies those of this rank.

        Args:
            w_up: A tensor or NumPy array of shape [E, H, 2I], with `gate` before `up`.
            w_down: A tensor or NumPy array of shape [E, I, H].
            group: As for the constructor.
            clamp_limit: As for the constructor.

        Returns:
            The module, with the dtypes and the device of the weights. It draws no random numbers.

        Raises:
            TypeError: If a weight does not have a floating-point dtype.
            ValueError: If the shapes do not match, or E is not a multiple of the group's size.
        """
        weights = [torch.as_tensor(weight).detach() for weight in (w_up, w_down)]
        # The layer validates CPU tensors, and these have the shapes and dtypes without the memory.
        templates = [torch.empty((), dtype=each.dtype, device="cpu").expand(each.shape) for each in weights]
        num_experts, intermediate_size, hidden_size = validate_expert_weights(*templates)[1].shape
        group = ExpertSharding(num_experts, group, weights[0].device).mesh or group  # With their device type.
        module = cls(
            hidden_size, intermediate_size, num_experts, group, clamp_limit=clamp_limit, device="meta"
        )
        sharding = module._sharding
        module.w_up, module.w_down = (
            sharding.create_parameter(sharding.select_local(each)) for each in weights
        )
        return module

    @classmethod
    def exclude_from_ddp(cls, model: nn.Module) -> None:
        """Leaves the data-parallel reduction of the experts' gradients to the caller.

        It is needed only on a `Communicator`, before `DistributedDataParallel(model)`. The gradients of the
        experts then remain sums, under `fully_shard` too, so divide them by the number of ranks. The first
        optimizer step raises RuntimeError if they are unchanged.

        Args:
            model: A module that contains any number of `MoEExperts`.
        """
        for experts in find_experts(model):
            experts._has_manual_reduction = True

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Initializes the weights as `nn.Linear` does.

        It draws one number from the default generator. If that is seeded equally on all ranks, an expert's
        weights do not depend on the number of ranks.
        """
        if self.w_up.is_meta:
            return
        seed = int(torch.randint(2**31, (), device="cpu"))
        generators = [torch.Generator().manual_seed(seed + expert) for expert in self.local_experts]
        for weight in (self.w_up, self.w_down):
            local = torch.empty(len(generators), *weight.shape[1:], dtype=weight.dtype, device="cpu")
            bound = weight.shape[1] ** -0.5
            for matrix, generator in zip(local, generators, strict=True):
                matrix.uniform_(-bound, bound, generator=generator)
            get_local(weight).copy_(get_local(self._sharding.distribute_like(local, weight)))

    def forward(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """Computes, for each token, the weighted sum of the outputs of its experts.

        Every rank must call it, and must run its backward pass if any rank does.

        Args:
            x: This rank's T tokens, of shape [..., H]. T may differ by rank and by call, and may be 0.
            expert_ids: Global expert indices, integers of shape [..., K] or [T, K]. -1 selects no expert.
            weights: The factor of each selected expert, with the shape of `expert_ids`.

        Returns:
            A tensor with the shape and dtype of `x`, also under autocast.

        Raises:
            TypeError: If an argument has the wrong dtype.
            ValueError: If a shape or an expert index is invalid on any rank, or the ranks' calls differ.
            RuntimeError: If two ranks have loaded the state dict of the same rank.
        """
        # torch.compile must not trace NumPy. A decorator would cost every user the compiler's import.
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run  # type: ignore[no-untyped-call]
        return run(x, expert_ids, weights)

    def _run(self, x: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        return self._computation.run(x, expert_ids, weights, *self._get_local_weights())

    def extra_repr(self) -> str:
        """Returns the sizes, the local experts and any `clamp_limit`, for `repr`."""
        _, intermediate_size, hidden_size = self.w_down.shape
        text = f"{hidden_size}, {intermediate_size}, {self.num_experts}, local_experts={self.local_experts}"
        clamp_limit = self._computation.clamp_limit
        return text if clamp_limit is None else f"{text}, clamp_limit={clamp_limit}"
