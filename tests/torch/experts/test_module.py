"""The results, gradients and arguments of `MoEExperts`, without data parallelism."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from pyhccl_aiv.torch import MoEExperts, clip_grad_norm_
from tests.support.torch_ranks import run_torch_ranks
from tests.torch.experts.models import (
    EXPERT_COUNT,
    HIDDEN_SIZE,
    Model,
    assert_clamp_gradient,
    assert_matches_reference,
    compute_loss,
    create_inputs,
    create_weights,
    gather_tensor,
    get_local,
)


def assert_dtypes_match_reference(group, size):
    token_counts = [150, 0, 9, 1][:size]
    assert_matches_reference(group, token_counts)
    assert_matches_reference(group, token_counts, torch.float64, clamp_limit=0.75)
    assert_matches_reference(group, token_counts, torch.bfloat16)
    assert_matches_reference(group, [0] * size, torch.float16)


def test_results_and_gradients_match_reference_on_each_kind_of_group():
    def body(rank, size):
        one_host, one_rank = dist.new_subgroups(2)[0], dist.new_subgroups(1)[0]
        assert one_host.communicator and not dist.group.WORLD.communicator
        # The dtype of an unpickled array equals np.float32, but is another object.
        one_host.communicator.all_reduce(pickle.loads(pickle.dumps(np.ones(3, np.float32))))
        groups = [(None, 4), (one_host, 2), (one_host.communicator, 2), (one_rank, 1)]
        groups += [(dist.new_group(backend="gloo"), 4), (init_device_mesh("cpu", [4]), 4)]
        for group, group_size in groups:
            assert_dtypes_match_reference(group, group_size)
            expert_ids = torch.tensor([[99 if rank % group_size == group_size - 1 else 0]])
            with pytest.raises(ValueError, match=r"expert.* 99"):
                MoEExperts(4, 4, 4, group)(torch.ones(1, 4), expert_ids, torch.ones(1, 1))

    run_torch_ranks(body, "aabb")


def test_gloo_group_works_in_process_without_communicator():
    run_torch_ranks(lambda rank, size: assert_dtypes_match_reference(None, size), backend="gloo")


def test_value_at_clamp_limit_keeps_its_gradient():
    def body(rank, size):
        assert_clamp_gradient(MoEExperts.from_weights(torch.eye(2)[None], torch.ones(1, 1, 2), clamp_limit=1))

    run_torch_ranks(body, "a")


@pytest.mark.parametrize("use_communicator", [False, True], ids=["process_group", "communicator"])
def test_module_supports_standard_module_operations(use_communicator):
    def body(rank, size):
        group = dist.group.WORLD.communicator if use_communicator else None
        for wrap in [
            lambda module: lambda *inputs: checkpoint(module, *inputs, use_reentrant=False),
            lambda module: lambda *inputs: checkpoint(module, *inputs, use_reentrant=True),
            lambda module: torch.compile(module, backend="eager"),
        ]:
            assert_matches_reference(group, [7, 4], wrap=wrap)

        torch.manual_seed(0)
        module = MoEExperts(HIDDEN_SIZE, 3, EXPERT_COUNT, group, clamp_limit=1.5)
        assert (
            repr(module)
            == f"MoEExperts(6, 3, 8, local_experts=range({4 * rank}, {4 * rank + 4}), clamp_limit=1.5)"
        )
        if use_communicator:
            assert type(module.w_up) is torch.nn.Parameter and module.w_up.shape == (4, 6, 6)
        else:
            assert module.w_up.placements == (Shard(0),) and module.w_up.shape == (8, 6, 6)
        torch.manual_seed(0)
        unsharded = MoEExperts(HIDDEN_SIZE, 3, EXPERT_COUNT, dist.new_subgroups(1)[0])
        assert len(get_local(unsharded.w_down).unique(dim=0)) == EXPERT_COUNT
        assert torch.equal(get_local(module.w_down), get_local(unsharded.w_down).chunk(2)[rank])

        x, expert_ids, weights, _ = create_inputs(rank, 5, torch.float32)
        y = module(x, expert_ids, weights)
        with torch.inference_mode():
            assert torch.equal(module(x[None], expert_ids, weights), y[None])
        with torch.autocast("cpu"):
            assert torch.equal(module(x, expert_ids, weights), y)
        assert module(x.bfloat16(), expert_ids, weights).dtype == torch.bfloat16
        duplicate = copy.deepcopy(module).double()
        assert_close(duplicate(x.double(), expert_ids, weights).float(), y)
        assert module.w_up.dtype == torch.float32

        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(y.sum(), module.w_up, create_graph=True)
        with torch.no_grad():
            module.w_up += 1
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()

        w_up, w_down = create_weights(torch.Generator().manual_seed(0))
        from_arrays = MoEExperts.from_weights(w_up.numpy(), w_down.numpy(), group)
        assert torch.equal(get_local(from_arrays.w_up), w_up.chunk(2)[rank])

        model, reference = Model(group), Model("dense")
        compute_loss(model, rank, 0).backward()
        sum(compute_loss(reference, peer, 0) for peer in range(size)).backward()
        for block in model:
            for parameter in block.router.parameters():
                dist.all_reduce(parameter.grad)
        for norm_type, max_norm in [(1, 8.0), (2, 0.25), (math.inf, 0.01), (3, 1.0)]:
            expected = torch.nn.utils.clip_grad_norm_(reference.parameters(), max_norm, norm_type)
            assert_close(clip_grad_norm_(model.parameters(), max_norm, norm_type), expected)
        assert_close(model[0].router.weight.grad, reference[0].router.weight.grad)
        if rank == 1:
            get_local(model[1].experts.w_up.grad)[0] = math.nan
        with pytest.raises(RuntimeError, match=r"norm of order 2\.0 is nan"):
            clip_grad_norm_(model, 1.0, error_if_nonfinite=True)
        model.zero_grad()
        assert clip_grad_norm_(model, 1.0) == 0

    run_torch_ranks(body)


def test_invalid_arguments_raise():
    def body(rank, size):
        for error_type, message, arguments in [
            (ValueError, r"num_experts \(3\) must be a multiple of the 2 ranks", (4, 4, 3)),
            (ValueError, "hidden_size must be from 1", (0, 4, 2)),
            (TypeError, "intermediate_size must be an integer", (4, True, 2)),
            (TypeError, "group must be", (4, 4, 2, "world")),
            (ValueError, "group must be a 1-D mesh", (4, 4, 2, init_device_mesh("cpu", (1, 2)))),
            (ValueError, r"orders its ranks as \[1, 0\]", (4, 4, 2, dist.DeviceMesh("cpu", [1, 0]))),
        ]:
            with pytest.raises(error_type, match=message):
                MoEExperts(*arguments)
        with pytest.raises(ValueError, match="w_up is on the meta device"):
            MoEExperts(4, 4, 2, device="meta")(torch.ones(1, 4), torch.tensor([[0]]), torch.ones(1, 1))
        module = MoEExperts(4, 4, 2)
        with pytest.raises(ValueError, match="norm_type must be positive"):
            clip_grad_norm_(module, 1.0, 0)
        replicated = DTensor.from_local(gather_tensor(module.w_up), module.w_up.device_mesh, [Replicate()])
        module.w_up = torch.nn.Parameter(replicated)
        with pytest.raises(ValueError, match="w_up must hold the 1 whole experts"):
            module(torch.ones(1, 4), torch.tensor([[0]]), torch.ones(1, 1))

    run_torch_ranks(body)
