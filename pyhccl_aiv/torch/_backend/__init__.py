"""The `torch.distributed` backend `"aiv"`.

`backend` implements c10d's interface. `planner` turns each call into collectives of a `Transport`: a
`Communicator` if the ranks share a host, or else a `HierarchicalTransport`. `bootstrap` creates them.
"""

from .registration import get_communicator, register_backend, reject_call

__all__ = ["get_communicator", "register_backend", "reject_call"]
