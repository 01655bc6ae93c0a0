"""Times `moe.ExpertLayer` on 2 ranks beside the usual PyTorch layer on Gloo and the matmuls alone.

Run it as `python benchmarks/moe_layer.py`. It needs about 3 GB of memory. In bfloat16 the peer is the faster
of the PyTorch layer in bfloat16 and in float32.
"""

import argparse
import os
import tempfile
import time
from typing import NamedTuple

import ml_dtypes  # noqa: F401 (it gives NumPy the name bfloat16)
import numpy as np
import torch
import torch.distributed as dist
from harness.formatting import format_time
from moe_timing import Step, print_header, print_row, time_interleaved
from threadpoolctl import threadpool_limits

import pyhccl_aiv as aiv
from pyhccl_aiv import moe
from pyhccl_aiv.torch import MoEExperts

RANKS = 2
MAX_SLOWDOWN = 5  # Beyond it, PyTorch's bfloat16 layer cannot be the faster peer, and would take minutes.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 4e-2}
LAYER, MODULE, MATMULS = "ExpertLayer", "MoEExperts", "Matmuls alone"
PYTORCH = {torch.float32: "PyTorch, float32", torch.bfloat16: "PyTorch, bfloat16"}
NAMES = LAYER, MODULE, *PYTORCH.values(), MATMULS


class Shape(NamedTuple):
    tokens: int
    hidden: int
    inner: int
    experts: int
    top_k: int


SHAPES = [Shape(16, 128, 64, 8, 2), Shape(32, 1024, 512, 16, 4), Shape(1024, 1024, 512, 16, 4)]


class GlooAllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, send_counts, recv_counts):
        ctx.reverse = recv_counts, send_counts
        out = rows.new_empty(sum(recv_counts), rows.shape[1])
        dist.all_to_all_single(out, rows.contiguous(), recv_counts, send_counts)
        return out

    @staticmethod
    def backward(ctx, grad):
        return GlooAllToAll.apply(grad, *ctx.reverse), None, None


def run_pytorch_layer(x, ids, weights, w_ups, w_downs):
    """Each expert's weights are leaves of their own, so that autograd does not stack their gradients."""
    order = ids.flatten().argsort(stable=True)
    token = order // ids.shape[1]
    sent = ids.flatten().bincount(minlength=RANKS * len(w_ups)).view(RANKS, -1)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    counts = sent.sum(1).tolist(), received.sum(1).tolist()
    rows = GlooAllToAll.apply(x.index_select(0, token), *counts)
    by_expert = (
        torch.arange(len(w_ups)).repeat(RANKS).repeat_interleave(received.flatten()).argsort(stable=True)
    )
    outputs = []
    blocks = rows.index_select(0, by_expert).split(received.sum(0).tolist())
    for block, w_up, w_down in zip(blocks, w_ups, w_downs, strict=True):
        gate, up = (block @ w_up).chunk(2, dim=1)
        outputs.append((torch.nn.functional.silu(gate) * up) @ w_down)
    returned = GlooAllToAll.apply(torch.cat(outputs).index_select(0, by_expert.argsort()), *counts[::-1])
    return torch.zeros_like(x).index_add_(0, token, returned * weights.flatten()[order, None])


def create_matmul_steps(rows: np.ndarray, w_up: np.ndarray, w_down: np.ndarray) -> tuple[Step, Step]:
    """Returns NumPy's float32 products for `rows[e]` rows of each local expert, on preallocated arrays."""
    forward, backward = [], []
    for count, up, down in zip(rows, w_up, w_down, strict=True):
        for weight in (up, down):
            rows_in, result, gradient = (
                np.ones((count, weight.shape[axis]), np.float32) for axis in (0, 1, 0)
            )
            forward.append((rows_in, weight, result))
            backward += [(result, weight.T, gradient), (rows_in.T, result, np.empty_like(weight))]
    return (lambda: [np.matmul(*each) for each in forward]), (lambda: [np.matmul(*each) for each in backward])


def view_as_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().view(torch.uint8).numpy().view(str(tensor.dtype).removeprefix("torch."))


def create_pytorch_steps(module, inputs, dy, dtype) -> tuple[Step, Step]:
    x, weights = (each.detach().to(dtype).requires_grad_() for each in inputs[::2])
    w_ups, w_downs = ([each.requires_grad_() for each in w.detach().to(dtype)] for w in module.parameters())
    arguments, dy = (x, inputs[1], weights, w_ups, w_downs), dy.to(dtype)
    y = run_pytorch_layer(*arguments)
    return (
        torch.no_grad()(lambda: run_pytorch_layer(*arguments)),
        lambda: torch.autograd.grad(y, [x, weights, *w_ups, *w_downs], dy, retain_graph=True),
    )


def create_steps(
    comm: aiv.Communicator, shape: Shape, dtype: torch.dtype, peer_types: list[torch.dtype]
) -> dict[str, tuple[Step, Step]]:
    """Returns the forward and backward step of each implementation, after comparing their results."""
    torch.manual_seed(comm.rank)
    module = MoEExperts(shape.hidden, shape.inner, shape.experts, comm, dtype=dtype)
    x, dy = torch.randn(2, shape.tokens, shape.hidden, dtype=dtype)
    weights, ids = torch.randn(shape.tokens, shape.experts).softmax(1).to(dtype).topk(shape.top_k)
    inputs = x.requires_grad_(), ids, weights.requires_grad_()
    layer = moe.ExpertLayer(comm, *map(view_as_array, module.parameters()))
    arrays, dy_array = list(map(view_as_array, inputs)), view_as_array(dy)
    layer_backward, module_y = layer.vjp(*arrays)[1], module(*inputs)
    steps = {
        LAYER: (lambda: layer(*arrays), lambda: layer_backward(dy_array)),
        MODULE: (
            torch.no_grad()(lambda: module(*inputs)),
            lambda: torch.autograd.grad(module_y, [x, weights, *module.parameters()], dy, retain_graph=True),
        ),
    }
    steps |= {PYTORCH[each]: create_pytorch_steps(module, inputs, dy, each) for each in peer_types}

    y, (dx, dweights, *dws) = (step() for step in steps[PYTORCH[torch.float32]])
    expected = [y, dx, dweights, torch.stack(dws[: len(dws) // 2]), torch.stack(dws[len(dws) // 2 :])]
    for name, to_array in ((LAYER, np.asarray), (MODULE, view_as_array)):
        forward, backward = steps[name]
        for result, reference in zip(map(to_array, [forward(), *backward()]), expected, strict=True):
            difference = np.abs(result.astype(np.float32) - reference.numpy()).max()
            if not difference <= TOLERANCES[dtype] * reference.abs().max():
                raise RuntimeError(f"{name} differs from PyTorch by {difference} for {shape}, {dtype}")

    if dtype == torch.float32:
        rows = comm.all_reduce(moe.count_rows(ids, shape.experts))[module.local_experts]
        steps[MATMULS] = create_matmul_steps(rows, layer.w_up, layer.w_down)
    return steps


def measure_bfloat16_slowdown() -> float:
    """Returns the time of PyTorch's bfloat16 matmul as a multiple of its float32 matmul's."""
    seconds = {}
    for dtype in (*TOLERANCES, *TOLERANCES):  # The second round is warm.
        rows, weight = torch.ones(64, 512, dtype=dtype), torch.ones(512, 512, dtype=dtype)
        start = time.thread_time()
        rows @ weight
        seconds[dtype] = time.thread_time() - start
    return seconds[torch.bfloat16] / seconds[torch.float32]


def run_rank(comm: aiv.Communicator, store: str, options: argparse.Namespace) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    threadpool_limits(1)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=comm.size, rank=comm.rank)
    slowdown = comm.all_reduce(np.array([measure_bfloat16_slowdown()]), "min")[0]
    for dtype in TOLERANCES:
        for shape in SHAPES[: 2 if options.quick else None]:
            times_bfloat16 = dtype == torch.bfloat16 and (slowdown < MAX_SLOWDOWN or shape == SHAPES[0])
            steps = create_steps(comm, shape, dtype, list(PYTORCH) if times_bfloat16 else [torch.float32])
            for index, direction in enumerate(("forward", "backward")):
                times = time_interleaved(comm, {n: s[index] for n, s in steps.items()}, options.seconds)
                if comm.rank != 0:
                    continue
                peer = min(times[name] for name in PYTORCH.values() if name in times)
                print_row(
                    ", ".join(map(str, shape)),
                    str(dtype).removeprefix("torch."),
                    direction,
                    *(format_time(1e3 * times[name]) if name in times else "" for name in NAMES),
                    f"{peer / times[LAYER]:.2f}x",
                    f"{times[LAYER] / times[MATMULS]:.2f}x" if MATMULS in times else "",
                )
    if comm.rank == 0 and slowdown >= MAX_SLOWDOWN:
        print(f"\nPyTorch's bfloat16 matmul takes {slowdown:.0f}x its float32 time: large layers omit it.")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="omit the largest shape")
    parser.add_argument("--seconds", type=float, help="time to spend on one row of the table")
    options = parser.parse_args()
    options.seconds = options.seconds or (1 if options.quick else 8)
    print(f"{RANKS} ranks with one thread each. Median milliseconds per call; the ratios are {LAYER}'s.\n")
    ratios = "Speed-up on PyTorch", "Time over the matmuls"
    print_header("Tokens per rank, H, I, experts, top-k", "dtype", "Pass", *NAMES, *ratios)
    with tempfile.TemporaryDirectory() as directory:
        aiv.spawn(run_rank, RANKS, f"{directory}/store", options, runtime="mock")


if __name__ == "__main__":
    main()
