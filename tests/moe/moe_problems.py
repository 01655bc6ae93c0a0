"""The inputs of a layer on every rank of a job, with reference results from single-process PyTorch."""

from typing import NamedTuple

import numpy as np
from ml_dtypes import bfloat16

TOLERANCES = {np.float64: 1e-12, np.float32: 1e-5, np.float16: 3e-3, bfloat16: 2e-2}


class Results(NamedTuple):
    y: np.ndarray
    x: np.ndarray
    weights: np.ndarray
    w_up: np.ndarray
    w_down: np.ndarray


class Problem:
    """`tokens` has a count for each rank. `routing` is even, skewed, masked, all_masked or an expert id."""

    def __init__(
        self,
        tokens,
        *,
        local=2,
        top_k=2,
        hidden=12,
        inner=5,
        dtype=np.float32,
        routing="even",
        clamp=None,
        seed=0,
    ):
        self.name = f"{tokens} tokens, {local} local, top {top_k}, {dtype.__name__}, {routing}, clamp {clamp}"
        random, total, experts = np.random.default_rng(seed), sum(tokens), local * len(tokens)
        self.size, self.local, self.dtype, self.clamp = len(tokens), local, dtype, clamp
        self._bounds = np.cumsum([0, *tokens])
        top_k = min(top_k, experts)
        self.x, self.dy = random.standard_normal((2, total, hidden)).astype(dtype)
        self.weights = random.random((total, top_k)).astype(dtype)
        self.w_up = (random.standard_normal((experts, hidden, 2 * inner)) / hidden**0.5).astype(dtype)
        self.w_down = (random.standard_normal((experts, inner, hidden)) / inner**0.5).astype(dtype)
        bias = np.arange(experts) * 2 if routing == "skewed" else 0
        self.ids = (random.standard_normal((total, experts)) + bias).argsort(axis=1)[:, :top_k]
        if routing in ("masked", "all_masked"):
            self.ids[random.random(self.ids.shape) < (0.4 if routing == "masked" else 1)] = -1
        elif isinstance(routing, int):
            self.ids[:] = [routing % experts] + [-1] * (top_k - 1)
        self.expected = None

    def get_token_slice(self, rank):
        return slice(*self._bounds[rank : rank + 2])

    def get_expert_slice(self, rank):
        return slice(rank * self.local, (rank + 1) * self.local)

    def get_inputs(self, rank):
        return tuple(array[self.get_token_slice(rank)].copy() for array in (self.x, self.ids, self.weights))

    def create_layer(self, comm, **options):
        from pyhccl_aiv import moe

        local = self.get_expert_slice(comm.rank)
        return moe.ExpertLayer(comm, self.w_up[local], self.w_down[local], clamp_limit=self.clamp, **options)

    def run_layer(self, layer, rank):
        y, backward = layer.vjp(*self.get_inputs(rank))
        return Results(y, *backward(self.dy[self.get_token_slice(rank)]))

    def compute_reference(self):
        """Fills in `expected`, so that the ranks need not import PyTorch."""
        import torch

        leaves = x, weights, w_up, w_down = [
            torch.tensor(array.astype(np.float64), requires_grad=True)
            for array in (self.x, self.weights, self.w_up, self.w_down)
        ]
        gate, up = torch.einsum("th,ehi->tei", x, w_up).chunk(2, dim=-1)
        if self.clamp is not None:
            # Not Tensor.clamp, whose gradient at the limit depends on PyTorch's version.
            gate = torch.where(gate > self.clamp, self.clamp, gate)
            up = torch.where(up.abs() > self.clamp, self.clamp * up.detach().sign(), up)
        every_output = torch.einsum("tei,eih->teh", torch.nn.functional.silu(gate) * up, w_down)
        chosen = torch.tensor(self.ids[..., None] == np.arange(len(w_up)))
        y = torch.einsum("te,teh->th", (weights[..., None] * chosen).sum(1), every_output)
        gradients = torch.autograd.grad(y, leaves, torch.tensor(self.dy.astype(np.float64)))
        self.expected = Results(*(tensor.detach().numpy() for tensor in (y, *gradients)))
        return self

    def find_mismatches(self, results, rank):
        """Returns the names of the rank's results that differ from the reference."""
        shares = [self.get_token_slice(rank)] * 3 + [self.get_expert_slice(rank)] * 2
        return [
            name
            for name, result, whole, share in zip(
                Results._fields, results, self.expected, shares, strict=True
            )
            if (result.shape, result.dtype) != (whole[share].shape, self.dtype)
            or not np.allclose(
                result.astype(np.float64), whole[share], 0, TOLERANCES[self.dtype] * abs(whole).max(initial=0)
            )
        ]

    def assert_matches(self, results, rank):
        if names := self.find_mismatches(results, rank):
            raise AssertionError(f"wrong {names} for {self.name}")
