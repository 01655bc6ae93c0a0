"""Ranks in a `torch.distributed` group, forked from an interpreter that has imported PyTorch once."""

import os
import tempfile
from datetime import timedelta

from .processes import Ranks

TORCH_MODULES = (
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "pyhccl_aiv.torch",
)

_gloo_groups = []


def run_torch_ranks(
    body, hosts="aa", *, backend="aiv", timeout=60, killed=(), preload=TORCH_MODULES, npu_stub=False
):
    """Returns each rank's `body(rank, size)`. `hosts` has a letter for each rank, which names its host."""
    with tempfile.TemporaryDirectory() as directory:

        def run_rank(rank):
            import torch
            import torch.distributed as dist

            from pyhccl_aiv._job import rendezvous
            from pyhccl_aiv.testing import enable_npu_stub

            if npu_stub:
                enable_npu_stub()
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            os.environ.setdefault("TORCH_FR_DUMP_ON_TIMEOUT", "0")  # Or a failure writes to ~/.cache/torch.
            rendezvous.get_host_identity = lambda: hosts[rank]
            torch.set_num_threads(1)
            torch.manual_seed(0)
            store = f"file://{directory}/store"
            dist.init_process_group(backend, store, timedelta(seconds=timeout), len(hosts), rank)
            if backend == "gloo":
                # A Gloo thread that drops the group's last reference joins itself, and so aborts.
                _gloo_groups.append(dist.group.WORLD)
            result = body(rank, len(hosts))
            if dist.is_initialized():
                dist.destroy_process_group()
            return result

        with Ranks(run_rank, len(hosts), preload=preload) as ranks:
            return ranks.get_results(killed=killed)
