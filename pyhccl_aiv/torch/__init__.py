"""PyTorch on pyhccl_aiv: the `torch.distributed` backend `"aiv"`, and expert parallelism."""

from ._activation import swiglu
from ._autograd import all_to_all_v
from ._backend import register_backend
from ._expert_parallel import register_ep_implementation
from ._experts import MoEExperts, clip_grad_norm_
from ._token_switch import TokenSwitchAIV

register_backend()

__all__ = [
    "MoEExperts",
    "TokenSwitchAIV",
    "all_to_all_v",
    "clip_grad_norm_",
    "register_ep_implementation",
    "swiglu",
]
