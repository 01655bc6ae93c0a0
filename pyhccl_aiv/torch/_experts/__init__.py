"""`MoEExperts`, and its integration with PyTorch's data parallelism, checkpoints and gradient clipping.

Each module imports only those before it: `sharding`, `gradients`, `state_dicts`, `parameters`, `clipping`,
`plain_shards`, `trainer`, `hooks`, `accelerator`, `computation`, `module`.
"""

from .clipping import clip_grad_norm_
from .module import MoEExperts

__all__ = ["MoEExperts", "clip_grad_norm_"]
