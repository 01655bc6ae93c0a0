"""The private names of DTensor's dispatcher, for operators on lists that mix DTensors and plain tensors."""

import functools
from collections import defaultdict
from typing import Any

import torch


def swap_implicit_replication(is_enabled: bool) -> bool:
    """Sets whether operators accept plain tensors beside DTensors, and returns the previous setting.

    The public `implicit_replication` is a context manager, and does not restore the previous setting.
    """
    from torch.distributed.tensor import DTensor

    was_enabled: bool = DTensor._op_dispatcher._allow_implicit_replication
    DTensor._op_dispatcher._allow_implicit_replication = is_enabled
    return was_enabled


@functools.cache
def allow_mixed_unscale() -> None:
    """Lets `GradScaler` unscale gradients of several layouts. PyTorch assumes that of the first."""
    from torch.distributed.tensor import DTensor

    unscale = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
    handlers: Any = DTensor._op_dispatcher._custom_op_handlers
    unscale_dtensors = handlers[unscale]

    def unscale_by_layout(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        gradients, *flag_and_scale = args
        groups = defaultdict(list)
        for each in gradients:
            groups[(each.device_mesh, each.placements) if isinstance(each, DTensor) else None].append(each)
        # The plain tensors come first, so that the reductions of the overflow flag include theirs.
        if plain := groups.pop(None, None):
            operator(plain, *flag_and_scale, **kwargs)
        for group in groups.values():
            unscale_dtensors(operator, (group, *flag_and_scale), kwargs)

    handlers[unscale] = unscale_by_layout
