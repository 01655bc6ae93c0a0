"""`MoEExperts` under DDP and FSDP2, against a model that one process trains on the tokens of all ranks.

These tests also cover each private name in `_compat/data_parallel.py` and `_compat/dtensor.py`, and
those for gradients in `_compat/replicated_tensors.py`.
"""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed._composable import replicate
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from pyhccl_aiv.torch import MoEExperts, clip_grad_norm_
from tests.support.torch_ranks import run_torch_ranks
from tests.torch.experts.models import (
    Block,
    Model,
    assert_same_outputs,
    assert_same_weights,
    assert_trains_like_reference,
    compute_loss,
    create_optimizer,
    create_tokens,
    gather_tensor,
    get_local,
)

on_each_backend = pytest.mark.parametrize("backend", ["aiv", "gloo"])


def get_expert_parameters(model):
    return [parameter for block in model for parameter in block.experts.parameters()]


def shard_model(model, mesh, expert_mesh=None, expert_options=(), **options):
    for block in model:
        if expert_mesh is not None:
            fully_shard(block.experts, mesh=expert_mesh, **options, **dict(expert_options))
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def assert_gradients(model, scale, steps=(0,)):
    """The gradients must be `scale` times those of the sum of all ranks' losses."""
    reference, ranks = Model("dense"), range(dist.get_world_size())
    sum(compute_loss(reference, rank, step) for rank in ranks for step in steps).backward()
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(gather_tensor(actual.grad), scale * expected.grad)


@on_each_backend
def test_ddp_matches_one_process(backend):
    def body(rank, size):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
        for group in (None, mesh["ep"], dist.new_subgroups(2)[0], dist.new_subgroups(1)[0]):
            assert_trains_like_reference(DistributedDataParallel(Model(group)))
        # The second replica starts from other weights, which DDP must overwrite.
        model = Model(mesh["ep"], seed=rank // 2)
        assert_trains_like_reference(DistributedDataParallel(model, find_unused_parameters=True))
        assert_trains_like_reference(copy.deepcopy(DistributedDataParallel(Model())))

        model = Model(mesh["ep"])
        for block in model:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
        with ddp.no_sync():
            compute_loss(ddp, rank, 0).backward()
        compute_loss(ddp, rank, 1).backward()
        assert_gradients(ddp, 1 / size, steps=(0, 1))

        with torch.autocast("cpu", cache_enabled=False):
            assert_trains_like_reference(DistributedDataParallel(Model()), tolerance=2e-2)

    run_torch_ranks(body, "aaaa", backend=backend)


def test_fused_optimizers_and_grad_scaler_match_one_process():
    def body(rank, size):
        def step_with_scaler(model, ranks, options):
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, eps=0.1, **options)
            scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
            for step in range(3):
                optimizer.zero_grad()
                scaler.scale(sum(compute_loss(model, each, step) for each in ranks) / len(ranks)).backward()
                if step == 1 and 1 in ranks:  # An overflow in one rank's experts must skip the step on all.
                    get_local(dict(model.named_parameters()).popitem()[1].grad)[0] = torch.inf
                scaler.step(optimizer)
                scaler.update()
            assert scaler.get_scale() == 4
            return model

        world = init_device_mesh("cpu", [size])
        for options in ({}, {"foreach": True}, {"fused": True}):
            reference = step_with_scaler(Model("dense"), range(size), options)
            for model in (DistributedDataParallel(Model()), fully_shard(Model(), mesh=world)):
                assert_same_weights(step_with_scaler(model, [rank], options), reference)
        with pytest.raises(RuntimeError, match="Tensor and DTensor"):  # Only the step allows it.
            model[0].experts.w_up + torch.ones(6)

    run_torch_ranks(body)


def test_exclude_from_ddp_requires_manual_scaling():
    def create_ddp(group):
        model = Model(group)
        MoEExperts.exclude_from_ddp(model)
        return DistributedDataParallel(model)

    def body(rank, size):
        ddp = create_ddp(None)

        def divide_gradients():
            for parameter in get_expert_parameters(ddp.module):
                parameter.grad /= size

        assert_trains_like_reference(ddp, after_backward=divide_gradients)
        ddp = create_ddp(None)
        for parameter in get_expert_parameters(ddp.module):
            parameter.register_hook(lambda gradient: gradient / size)
        assert_trains_like_reference(ddp)

        for group in (None, dist.group.WORLD.communicator):
            ddp = create_ddp(group)
            optimizer = create_optimizer(ddp)
            for step in range(2):
                compute_loss(ddp, rank, step).backward()
            for use_gradients in (optimizer.step, functools.partial(clip_grad_norm_, ddp, 1.0)):
                with pytest.raises(
                    RuntimeError, match=r"divide w_up\.grad .* remove the call to exclude_from_ddp"
                ):
                    use_gradients()
            for parameter in get_expert_parameters(ddp.module):
                parameter.grad.data.div_(size)
            optimizer.step()

    run_torch_ranks(body)


def test_clipping_and_grad_scaler_of_pytorch_cover_all_experts_on_communicator():
    def body(rank, size):
        model, reference = Model(dist.group.WORLD.communicator), Model("dense")
        compute_loss(model, rank, 0).backward()
        for block in model:
            for parameter in block.router.parameters():
                dist.all_reduce(parameter.grad)
        sum(compute_loss(reference, peer, 0) for peer in range(size)).backward()
        for max_norm, norm_type in [(0.5, 2), (0.1, 1), (0.001, torch.inf)]:
            norms = [
                torch.nn.utils.clip_grad_norm_(each.parameters(), max_norm, norm_type)
                for each in (model, reference)
            ]
            assert_close(*norms)

        scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
        scaler.scale(compute_loss(model, rank, 0)).backward()
        if rank == 1:
            model[1].experts.w_down.grad[0] = torch.inf
        scaler.step(create_optimizer(model))
        scaler.update()
        assert scaler.get_scale() == 4
        assert_same_outputs(model, reference, rank)

    run_torch_ranks(body)


def test_experts_accept_results_of_functional_collectives():
    def body(rank, size):
        model, reference = Model(), Model("dense")
        gradients = []
        for each in (model, reference):
            x = all_reduce(create_tokens(rank=0), "sum", dist.group.WORLD).requires_grad_()
            each(x).backward(all_reduce(create_tokens(rank=0, step=1), "sum", dist.group.WORLD))
            gradients.append(each[0].router.weight.grad)
        assert_close(*gradients, rtol=1e-4, atol=1e-4)

    run_torch_ranks(body)


def test_unsupported_wrappers_raise():
    def body(rank, size):
        with pytest.raises(RuntimeError, match="on a Communicator: create it on a process group, or call"):
            DistributedDataParallel(Model(dist.group.WORLD.communicator))
        with pytest.raises(ValueError, match="needs a trainable parameter outside MoEExperts"):
            DistributedDataParallel(MoEExperts(2, 2, 4))
        with pytest.raises(TypeError, match="use fully_shard"):
            FullyShardedDataParallel(Model(), device_id=torch.device("cpu"))
        for group in (None, dist.group.WORLD.communicator):
            with pytest.raises(ValueError, match="weights of MoEExperts without their module"):
                compute_loss(replicate(Model(group)), rank, 0)
            model = Model(group)
            with pytest.raises(TypeError, match="ZeroRedundancyOptimizer would overwrite"):
                ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=1.0).step()
        mesh = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("dp", "single", "ep"))
        with pytest.raises(ValueError, match="pass process_group= instead"):
            DistributedDataParallel(Model(mesh["ep"]), device_mesh=mesh["dp"])
        model = shard_model(Model(mesh["ep"]), init_device_mesh("cpu", [size]), mesh["single"])
        with pytest.raises(ValueError, match="over 4 ranks, but the experts only over 1 groups of 2"):
            compute_loss(model, rank, 0)
        model, three_ranks = Model(mesh["ep"]), dist.new_group([0, 1, 2])
        if rank < 3:
            with pytest.raises(ValueError, match="each shard of the experts equally often"):
                DistributedDataParallel(model, process_group=three_ranks)

    run_torch_ranks(body, "aaaa")


@on_each_backend
def test_fsdp_and_hsdp_match_one_process(backend):
    def body(rank, size):
        world = init_device_mesh("cpu", [size])
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
        assert_trains_like_reference(fully_shard(Model(), mesh=world))
        model = Model()
        ignored = set(get_expert_parameters(model))
        assert_trains_like_reference(fully_shard(model, mesh=world, ignored_params=ignored))
        for group in (world, mesh["ep"]):
            for dense_mesh in (world, mesh):
                assert_trains_like_reference(shard_model(Model(group), dense_mesh))
        assert_trains_like_reference(shard_model(Model(), world, expert_mesh=world))
        model = Model(mesh["ep"])
        if rank >= 2:  # The second replica starts from other weights, as it does with another seed.
            model[0].experts.reset_parameters()
        assert_trains_like_reference(shard_model(model, world))

        for dense_mesh, axis in ((world, 0), (mesh, 1)):
            options = {"shard_placement_fn": lambda _, axis=axis: Shard(axis)}
            model = shard_model(Model(mesh["ep"]), dense_mesh, mesh["dp"], options)
            assert get_local(model[0].experts.w_up).numel() == model[0].experts.w_up.numel() // size
            assert_trains_like_reference(model)

        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        for expert_mesh in (None, mesh["dp"]):
            model = shard_model(Model(mesh["ep"]), world, expert_mesh, mp_policy=policy)
            assert_trains_like_reference(model, tolerance=2e-2)

            model = shard_model(Model(mesh["ep"]), world, expert_mesh)
            for module in model.modules():
                if hasattr(module, "set_gradient_divide_factor"):
                    module.set_gradient_divide_factor(3.0)
                    module.set_force_sum_reduction_for_comms(True)
            compute_loss(model, rank, 0).backward()
            assert_gradients(model, 1 / 3)

    run_torch_ranks(body, "aaaa", backend=backend)


def test_fsdp_preserves_experts_on_communicator_and_from_meta_device():
    def body(rank, size):
        world = init_device_mesh("cpu", [size])
        model = shard_model(Model(dist.group.WORLD.communicator), world, expert_mesh=world)
        assert_same_outputs(model, Model("dense"), rank)
        compute_loss(model, rank, 0).backward()
        reference = Model("dense")
        (sum(compute_loss(reference, peer, 0) for peer in range(size)) / size).backward()
        assert_close(model[0].experts.w_up.grad, reference[0].experts.w_up.grad.chunk(size)[rank])

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "ep"))
        with torch.device("meta"):
            model = torch.nn.Sequential(Block(MoEExperts(6, 3, 6, mesh["ep"])))
        experts = shard_model(model, world, mesh["dp"]).to_empty(device="cpu")[0].experts
        torch.manual_seed(0)
        experts.reset_parameters()
        torch.manual_seed(0)
        expected = get_local(MoEExperts(6, 3, 6, mesh["ep"]).w_up).chunk(2)[rank // 2]
        assert torch.equal(get_local(experts.w_up), expected)

    run_torch_ranks(body, "aaaa")
