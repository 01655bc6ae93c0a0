"""Creating and destroying process groups."""

import os
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import pyhccl_aiv as aiv
from pyhccl_aiv._communicator import Options
from pyhccl_aiv._communicator.options import Placement
from pyhccl_aiv.torch._backend import get_communicator
from pyhccl_aiv.torch._backend.placement import RankLocation, partition_ranks
from tests.support.processes import run_in_process
from tests.support.torch_ranks import TORCH_MODULES, run_torch_ranks

TIMEOUT = timedelta(seconds=60)


def assert_group_reduces(rank, members, group=None):
    dist.all_reduce(x := torch.full([64], 2.0**rank), group=group)
    assert x.tolist() == [sum(2**member for member in members)] * 64


def test_backend_is_found_without_an_import(run_python):
    program = (
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('aiv', store=dist.HashStore(), world_size=1, rank=0)\n"
        "dist.all_reduce(torch.ones(1), async_op=True)\n"
        "print(dist.group.WORLD.communicator.size)\n"
    )
    assert run_python(program).stdout == "1\n"


def test_old_pytorch_gets_an_error_that_names_the_required_version():
    def create_group():
        with (
            mock.patch("torch.__version__", "2.9.1+cpu"),
            pytest.raises(RuntimeError, match=r"needs PyTorch 2\.14 or later, but this is 2\.9\.1"),
        ):
            dist.init_process_group("aiv", store=dist.HashStore(), world_size=1, rank=0)

    run_in_process(create_group, preload=TORCH_MODULES)


def test_groups_inside_a_host_use_the_kernels():
    def body(rank, size):
        assert dist.get_backend() == "aiv"
        assert dist.group.WORLD.communicator is None
        for members, is_local in ([0, 1], True), ([1, 2], False), ([3], True), ([0, 1, 3], False):
            group = dist.new_group(members)
            if rank in members:
                assert_group_reduces(rank, members, group)
                communicator = group.communicator
                assert (communicator is not None) == is_local
                if is_local and len(members) > 1:
                    assert communicator.history()[-1].kernel.startswith("aiv_all_reduce")
                dist.destroy_process_group(group)
                assert not is_local or communicator.closed
                with pytest.raises(aiv.HcclError, match="destroyed"):
                    group.allreduce(torch.ones(1))

    run_torch_ranks(body, "aabb")


def test_group_in_a_gloo_job_uses_the_kernels():
    def body(rank, size):
        assert get_communicator(dist.group.WORLD) is None and not hasattr(dist.group.WORLD, "communicator")
        group = dist.new_group([1, 2], backend="aiv")
        if rank:
            assert_group_reduces(rank, [1, 2], group)
            assert group.communicator.history()[-1].kernel == "aiv_all_reduce_float"

    run_torch_ranks(body, "aaa", backend="gloo")


def test_device_string_selects_the_backend_for_cpu_tensors():
    def body(rank, size):
        assert_group_reduces(rank, range(size))
        assert dist.group.WORLD.communicator.history()[-1].kernel == "aiv_all_reduce_float"
        assert dist.group.WORLD.get_backend(torch.device("cuda")).name() == "gloo"
        dist.barrier()

    run_torch_ranks(body, backend="cpu:aiv,cuda:gloo")


def test_subgroup_of_a_job_beyond_the_910b_limit_reduces():
    def body(rank, size):
        pair = dist.new_group([0, size - 1])
        if rank in (0, size - 1):
            assert_group_reduces(rank, [0, size - 1], pair)
        assert_group_reduces(rank, range(size))

    run_torch_ranks(body, "a" * 9)


@pytest.mark.parametrize("hosts", ["aaaa", "aabb"])
def test_split_group_creates_working_subgroups(hosts):
    def body(rank, size):
        members = [[0, 1, 2], [3]][rank == 3]
        group = dist.split_group(split_ranks=[[0, 1, 2], [3]], timeout=timedelta(seconds=77))
        assert_group_reduces(rank, members, group)
        assert group.get_backend(torch.device("cpu")).options._timeout == timedelta(seconds=77)
        assert dist.group.WORLD.get_backend(torch.device("cpu")).options._timeout == TIMEOUT
        if rank == 3:
            return
        nested = dist.split_group(group, [[1, 2]])
        if rank == 0:
            assert nested == dist.GroupMember.NON_GROUP_MEMBER
        else:
            assert dist.get_process_group_ranks(nested) == [1, 2]
            assert_group_reduces(rank, [1, 2], nested)

    run_torch_ranks(body, hosts)


@pytest.mark.parametrize("hosts", ["aaa", "aab"])
def test_default_group_is_recreated_on_the_same_store_at_any_size(hosts, tmp_path):
    def body(rank, size):
        coordinator = dist.ProcessGroupGloo(dist.FileStore(str(tmp_path / "coordinator")), rank, size)
        store = dist.FileStore(str(tmp_path / "store"))
        for iteration, world_size in enumerate([3, 3, 2, 3, 3]):
            if dist.is_initialized():
                dist.destroy_process_group()
            if rank < world_size:
                time.sleep(0.1 * (iteration % 3 == rank))  # The others first see the previous group's keys.
                dist.init_process_group("aiv", store=store, timeout=TIMEOUT, world_size=world_size, rank=rank)
                assert_group_reduces(rank, range(world_size))
            coordinator.barrier().wait()

    run_torch_ranks(body, hosts)


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_forked_child_recreates_the_default_group_and_leaves_the_parent_intact(hosts, tmp_path):
    def body(rank, size):
        def run_child():
            with pytest.raises(aiv.HcclError):
                dist.all_reduce(torch.ones(1))
            dist.destroy_process_group()
            dist.init_process_group("aiv", f"file://{tmp_path}/store", TIMEOUT, size, rank)
            assert dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()[0] == size
            dist.destroy_process_group()

        dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
        run_in_process(run_child)
        assert_group_reduces(rank, range(size))
        dist.monitored_barrier()

    run_torch_ranks(body, hosts)


def test_two_jobs_on_one_host_form_a_common_group_with_kernels(tmp_path):
    def body(rank, size):
        dist.destroy_process_group()
        dist.init_process_group("aiv", f"file://{tmp_path}/job{rank // 2}", TIMEOUT, 2, rank % 2)
        store = dist.FileStore(str(tmp_path / "common"))
        # Reinforcement learning frameworks create such a group with this private call.
        group, _ = dist.distributed_c10d._new_process_group_helper(
            size, rank, [], "aiv", store, "weights", timeout=TIMEOUT
        )
        merged = dist.group.WORLD.merge_remote_group(
            dist.PrefixStore("merged", store), size, TIMEOUT, "merged"
        )
        for common in (group, merged):
            common.allreduce(x := torch.tensor([2.0**rank])).wait()
            assert x.item() == 15
            assert common.communicator.history()[-1].kernel.startswith("aiv_all_reduce")
        assert_group_reduces(rank, [rank // 2 * 2, rank // 2 * 2 + 1])

    run_torch_ranks(body, "aaaa")


def test_jobs_that_do_not_fit_one_server_get_separate_communicators():
    def partition(*jobs):
        locations = [
            RankLocation("host", Placement(index, device)) for device, size in jobs for index in range(size)
        ]
        return [
            {rank: placement.device_index for rank, placement in ranks.items()}
            for ranks in partition_ranks(locations, Options(runtime="mock"))
        ]

    assert partition(("910B", 2), ("910B", 1)) == [{0: 0, 1: 1, 2: 2}]
    assert partition(("910B", 1), ("910_93", 2)) == [{0: 0}, {1: 0, 2: 1}]
    assert partition(("910B", 7), ("910B", 2)) == [{rank: rank for rank in range(8)}, {8: 1}]


@pytest.mark.parametrize(("rank", "missing"), [(0, "ranks 1, 2"), (1, "rank 0")])
def test_missing_rank_is_named_at_start_up(rank, missing):
    def create_group():
        with (
            mock.patch("pyhccl_aiv.torch._backend.bootstrap.LOADING_SECONDS", 0),
            pytest.raises(aiv.CollectiveTimeout, match=f"for {missing} to join"),
        ):
            store, timeout = dist.HashStore(), timedelta(seconds=0.1)
            dist.init_process_group("aiv", store=store, timeout=timeout, world_size=3, rank=rank)

    run_in_process(create_group, preload=TORCH_MODULES)


def test_destroyed_groups_leak_no_descriptors_or_threads():
    def body(rank, size):
        counts = []
        for _ in range(4):
            group = dist.new_group()
            dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().wait()
            dist.destroy_process_group(group)
            dist.barrier()
            counts.append([len(os.listdir(f"/proc/self/{name}")) for name in ("fd", "task")])
        # A thread or descriptor may still be closing. A leak would add at least one for each group.
        assert all(last - first < 3 for first, last in zip(counts[0], counts[-1], strict=True)), counts

    run_torch_ranks(body, "aab")
