"""`TokenDispatcher` on CPU tensors and process groups: exact results, autograd, checkpointing and compile."""

import pytest

from tests.support.torch_ranks import run_torch_ranks


@pytest.mark.parametrize(("backend", "hosts"), [("aiv", "aaa"), ("gloo", "aa"), ("aiv", "aab")])
def test_results_gradients_and_errors_on_a_process_group(backend, hosts):
    def run_rank(rank, size):
        import torch.distributed as dist

        from tests.moe import dispatch_tensor_checks as checks

        checks.run_checks(dist.group.WORLD, rank, size, "cpu")
        checks.check_large_gradients(dist.group.WORLD)

    run_torch_ranks(run_rank, hosts, backend=backend)


def test_checkpointing_and_compile_preserve_gradients():
    def run_rank(rank, size):
        import torch
        import torch.distributed as dist
        from torch.utils.checkpoint import checkpoint

        from tests.moe import dispatch_tensor_checks as checks

        for wrap in [
            lambda block: lambda *inputs: checkpoint(block, *inputs, use_reentrant=False),
            lambda block: lambda *inputs: checkpoint(block, *inputs, use_reentrant=True),
            lambda block: torch.compile(block, backend="aot_eager"),
        ]:
            for tokens, layout in [([5, 9], "expert_major"), ([7, 0], "flat"), ([3, 4], "expert_major")]:
                checks.check_gradients(dist.group.WORLD, rank, "cpu", tokens, wrap=wrap, layout=layout)

    run_torch_ranks(run_rank)


def test_subgroup_and_expert_layer_run_on_gloo():
    def run_rank(rank, size):
        import torch.distributed as dist

        from pyhccl_aiv import moe
        from tests.moe import dispatch_tensor_checks as checks
        from tests.moe.moe_problems import Problem

        group = dist.new_group([0, 2])
        if rank == 1:
            with pytest.raises(TypeError, match="a ProcessGroup that holds this rank"):
                moe.TokenDispatcher(group, 2)
            return
        checks.check_gradients(group, rank // 2, "cpu", [4, 6])
        for problem in (Problem([0, 700]), Problem([5, 3], local=300)):
            local = problem.get_expert_slice(rank // 2)
            layer = moe.ExpertLayer(group, problem.w_up[local], problem.w_down[local])
            results = problem.run_layer(layer, rank // 2)
            problem.compute_reference().assert_matches(results, rank // 2)

    run_torch_ranks(run_rank, "aaa", backend="gloo")
