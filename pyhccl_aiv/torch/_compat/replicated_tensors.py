"""The private functions of PyTorch that take a plain tensor to be equal on all ranks."""

import torch

from ..._job.import_hooks import call_after_import
from .wrapping import Wrapper, wrap_function


def wrap_replicated_tensor_functions(
    *, compute_total_norm: Wrapper, unscale_gradients: Wrapper, gather_state_dict: Wrapper
) -> None:
    """Wraps the norm of `clip_grad_norm_`, `GradScaler`'s overflow check, and `full_state_dict=True`."""
    wrap_function(torch.nn.utils.clip_grad, "_get_total_norm", compute_total_norm)
    wrap_function(torch.amp.GradScaler, "_unscale_grads_", unscale_gradients)
    call_after_import(
        "torch.distributed.checkpoint.state_dict",
        lambda module: wrap_function(module, "_gather_state_dict", gather_state_dict),
    )
