"""The program of each rank in `test_two_hosts`. One rank is killed at the end; the others save results."""

import copy
import os
import signal
import sys
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import pyhccl_aiv as aiv
import pyhccl_aiv.torch


def reduce_in_groups():
    """Reduces over the world, over this host, and over the ranks that have this local rank."""
    local, _ = dist.new_subgroups(2)
    cross_host, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    results = {}
    for name, group in {"world": dist.group.WORLD, "local": local, "cross_host": cross_host}.items():
        dist.all_reduce(x := torch.tensor([10.0**rank]), group=group)
        results[name] = x.item(), group.communicator and group.communicator.history()[-1].kernel
    return results


def measure_traffic(collective, group):
    """Returns the bytes that this host sends in a collective, as a multiple of the tensor's size."""
    x = torch.full([1 << 21], rank + 1.0)
    before = psutil.net_io_counters(pernic=True)["wire"].bytes_sent
    dist.barrier()
    collective(x, group=group)
    dist.barrier()
    return (psutil.net_io_counters(pernic=True)["wire"].bytes_sent - before) / x.nbytes


def compute_gradients(network, group):
    model = DistributedDataParallel(copy.deepcopy(network), process_group=group)
    model(torch.full([2, 5], rank + 1.0)).square().sum().backward()
    return [weight.grad for weight in model.parameters()]


def run_experts(group):
    """Returns this rank's output and gradients for 8 experts. A group of one computes those of all ranks."""
    torch.manual_seed(0)
    w_up, w_down, tokens = torch.randn(8, 6, 10), torch.randn(8, 5, 6), torch.randn(4, 7, 6)
    weights, ids = torch.rand(4, 7, 8).topk(2)
    layer = pyhccl_aiv.torch.MoEExperts.from_weights(w_up, w_down, group)
    if group.size() == 1:
        y = layer(tokens.requires_grad_(), ids, weights)
        y.square().sum().backward()
        return y[rank].detach(), tokens.grad[rank], layer.w_up.grad.to_local().chunk(4)[rank]
    y = layer(x := tokens[rank].requires_grad_(), ids[rank], weights[rank])
    y.square().sum().backward()
    return y.detach(), x.grad, layer.w_up.grad.to_local()


def kill_one_rank():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Or torchrun terminates the other rank of that host first.
    dist.barrier(gloo)
    if rank == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        dist.all_reduce(torch.ones(4))
    except aiv.HcclError as error:
        return type(error).__name__


os.environ["TORCH_FR_DUMP_ON_TIMEOUT"] = "0"
dist.init_process_group("aiv", timeout=timedelta(seconds=120))
rank, gloo = dist.get_rank(), dist.new_group(backend="gloo")
network = torch.nn.Linear(5, 3)
results = {
    "groups": reduce_in_groups(),
    "traffic": {
        name: [measure_traffic(collective, group) for group in (None, gloo)]
        for name, collective in {
            "all_reduce": dist.all_reduce,
            "all_gather": lambda x, group: dist.all_gather_single(x, x.chunk(4)[rank].clone(), group),
            "broadcast": lambda x, group: dist.broadcast(x, 0, group),
        }.items()
    },
    "gradients": [compute_gradients(network, group) for group in (None, gloo)],
    "experts": [run_experts(group) for group in (dist.group.WORLD, dist.new_subgroups(1)[0])],
}
results["error_type"] = kill_one_rank()
torch.save(results, Path(sys.argv[1], f"rank{rank}.pt"))
sys.exit(1)  # Or this host's torchrun waits five minutes for the other's to succeed.
