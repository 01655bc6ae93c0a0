"""A small MoE model, its one-process reference, and the steps that compare the two."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing import assert_close

from pyhccl_aiv.torch import MoEExperts, clip_grad_norm_

HIDDEN_SIZE, INTERMEDIATE_SIZE, EXPERT_COUNT = 6, 3, 8
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
MAX_NORM = 0.05  # Below every gradient norm of `Model`, so that each step clips.


class DenseExperts(nn.Module):
    """All experts in one process. It spells out the clamp, whose gradient at the limit varies by release."""

    def __init__(self, w_up, w_down, clamp_limit=None):
        super().__init__()
        self.w_up, self.w_down, self.clamp_limit = nn.Parameter(w_up), nn.Parameter(w_down), clamp_limit

    @torch.autocast("cpu", enabled=False)
    def forward(self, x, expert_ids, weights):
        gate, up = torch.einsum("th,tkhi->tki", x, self.w_up[expert_ids]).chunk(2, -1)
        if (limit := self.clamp_limit) is not None:
            gate = torch.where(gate > limit, limit, gate)
            up = torch.where(up.abs() > limit, limit * up.detach().sign(), up)
        factors = weights.to(x.dtype) * (expert_ids >= 0)
        return torch.einsum("tk,tki,tkih->th", factors, gate * gate.sigmoid() * up, self.w_down[expert_ids])


def create_weights(generator):
    w_up = torch.randn(EXPERT_COUNT, HIDDEN_SIZE, 2 * INTERMEDIATE_SIZE, generator=generator) / 2
    return w_up, torch.randn(EXPERT_COUNT, INTERMEDIATE_SIZE, HIDDEN_SIZE, generator=generator) / 2


class Block(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.router, self.experts = nn.Linear(HIDDEN_SIZE, EXPERT_COUNT), experts

    def forward(self, x):
        weights, expert_ids = self.router(x).softmax(-1).topk(3)
        y = self.experts(x, expert_ids, weights)
        assert y.dtype == x.dtype
        return x + y


class Model(nn.Sequential):
    """Two blocks. Equal values of `seed` give equal weights, and `group="dense"` gives the reference."""

    def __init__(self, group=None, seed=0):
        generator = torch.manual_seed(seed)
        weights = [create_weights(generator) for _ in range(2)]
        experts = [
            DenseExperts(*w) if group == "dense" else MoEExperts.from_weights(*w, group) for w in weights
        ]
        super().__init__(*map(Block, experts))


def create_tokens(rank, step=0):
    generator = torch.Generator().manual_seed(100 * step + rank)
    return torch.randn(5 + rank, HIDDEN_SIZE, generator=generator)


def compute_loss(model, rank, step):
    return model(create_tokens(rank, step)).float().square().mean()


def create_optimizer(model):
    """Unlike Adam, SGD shows a wrong scale of the gradients in the weights."""
    return torch.optim.SGD(model.parameters(), lr=2.0, momentum=0.9)


def train(model, optimizer, steps, after_backward=lambda: None):
    """Returns the gradient norm of each step."""
    norms = []
    for step in steps:
        optimizer.zero_grad()
        compute_loss(model, dist.get_rank(), step).backward()
        after_backward()
        norms.append(clip_grad_norm_(model, MAX_NORM).item())
        optimizer.step()
    return norms


def train_reference(rank_counts):
    """Returns the reference and its gradient norms, after a step on the tokens of each number of ranks."""
    model, norms = Model("dense"), []
    optimizer = create_optimizer(model)
    for step, size in enumerate(rank_counts):
        optimizer.zero_grad()
        (sum(compute_loss(model, rank, step) for rank in range(size)) / size).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM).item())
        optimizer.step()
    assert min(norms, default=1) > MAX_NORM
    return model, norms


def gather_tensor(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def get_local(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def assert_same_weights(model, reference, tolerance=1e-5):
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(gather_tensor(actual), expected.detach(), rtol=0, atol=tolerance)


def assert_same_outputs(model, reference, rank):
    with torch.no_grad():
        assert_close(model(create_tokens(rank)), reference(create_tokens(rank)), rtol=0, atol=1e-4)


def assert_trains_like_reference(model, tolerance=1e-5, **options):
    norms = train(model, create_optimizer(model), range(3), **options)
    reference, expected_norms = train_reference([dist.get_world_size()] * 3)
    assert_close(norms, expected_norms, rtol=10 * tolerance, atol=0)
    assert_same_weights(model, reference, tolerance)


def create_inputs(rank, token_count, dtype):
    """Returns x, expert_ids with some of -1, weights, and the gradient of the result."""
    generator = torch.Generator().manual_seed(rank)
    x, dy = torch.randn(2, token_count, HIDDEN_SIZE, generator=generator).to(dtype)
    scores = torch.rand(token_count, EXPERT_COUNT, generator=generator) * torch.arange(EXPERT_COUNT, 0, -1)
    weights, expert_ids = scores.topk(2)
    expert_ids[torch.rand(expert_ids.shape, generator=generator) < 0.2] = -1
    return x, expert_ids, (weights / 8).to(dtype), dy


def run_pass(module, x, expert_ids, weights, dy):
    y = module(x.requires_grad_(), expert_ids, weights.requires_grad_())
    y.backward(dy)
    return y.detach(), x.grad, weights.grad


def assert_matches_reference(
    group, token_counts, dtype=torch.float32, clamp_limit=None, wrap=lambda module: module, device="cpu"
):
    w_up, w_down = (weight.to(dtype) for weight in create_weights(torch.Generator().manual_seed(0)))
    module = MoEExperts.from_weights(w_up.to(device), w_down.to(device), group, clamp_limit=clamp_limit)
    reference = DenseExperts(w_up.double(), w_down.double(), clamp_limit)
    experts = module.local_experts
    rank = experts.start // len(experts)
    results = []
    for peer, count in enumerate(token_counts):
        x, expert_ids, weights, dy = create_inputs(peer, count, dtype)
        results.append(run_pass(reference, x.double(), expert_ids, weights.double(), dy.double()))
    expected = [
        *results[rank],
        *(weight.grad[experts.start : experts.stop] for weight in reference.parameters()),
    ]
    actual = run_pass(
        wrap(module), *(each.to(device) for each in create_inputs(rank, token_counts[rank], dtype))
    )
    for result, value in zip(
        [*actual, *(get_local(w.grad) for w in module.parameters())], expected, strict=True
    ):
        assert (result.dtype, result.device.type) == (dtype, device)
        scale = max(value.abs().flatten().tolist(), default=0)
        assert_close(result.cpu().double(), value, rtol=0, atol=TOLERANCES[dtype] * scale)


def assert_clamp_gradient(module, device="cpu"):
    """`module` has one expert, with gate = x[:, 0] and up = x[:, 1], and `clamp_limit=1`."""
    points = [(1, 1), (1, -1), (1.5, 1), (1, 1.5), (0.5, -1.5), (-3, 0.5)]
    x = torch.tensor(points).to(device).requires_grad_()
    expert_ids, weights = torch.zeros(6, 1, dtype=torch.int64).to(device), torch.ones(6, 1).to(device)
    module(x, expert_ids, weights)[:, 0].sum().backward()
    for (raw_gate, raw_up), gradient in zip(points, x.grad.cpu().tolist(), strict=True):
        gate, up = min(raw_gate, 1), max(-1, min(raw_up, 1))
        sigmoid = 1 / (1 + math.exp(-gate))
        d_gate = up * sigmoid * (1 + gate * (1 - sigmoid)) if raw_gate <= 1 else 0
        d_up = gate * sigmoid if abs(raw_up) <= 1 else 0
        assert gradient == pytest.approx([d_gate, d_up], abs=1e-6)
