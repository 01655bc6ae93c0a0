"""One job under `torchrun --nnodes 2`, on two network namespaces of two ranks each."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import REPOSITORY_ROOT


@pytest.fixture(scope="module")
def rank_results(tmp_path_factory):
    """The results of each rank but the killed one."""
    probe = subprocess.run(["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "true"])
    if probe.returncode or not shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin"):
        pytest.skip("needs user namespaces and iproute2")
    directory = tmp_path_factory.mktemp("two_hosts")
    command = [
        REPOSITORY_ROOT / "benchmarks/two_hosts.sh",
        sys.executable,
        Path(__file__).with_name("two_hosts_program.py"),
        directory,
    ]
    job = subprocess.run(command, capture_output=True, text=True, timeout=280)
    files = sorted(directory.iterdir())
    assert [file.stem for file in files] == ["rank0", "rank1", "rank2"], job.stderr
    assert job.returncode and "SIGKILL" in job.stderr
    return [torch.load(file) for file in files]


def test_groups_inside_a_host_use_the_kernels(rank_results):
    for results, local_sum, cross_host_sum in zip(
        rank_results, [11, 11, 1100], [101, 1010, 101], strict=True
    ):
        assert results["groups"] == {
            "world": (1111, None),
            "local": (local_sum, "aiv_all_reduce_float"),
            "cross_host": (cross_host_sum, None),
        }


@pytest.mark.parametrize(("name", "min_traffic"), [("all_reduce", 1), ("all_gather", 0.5), ("broadcast", 1)])
def test_data_crosses_the_network_once(rank_results, name, min_traffic):
    traffic, gloo_traffic = rank_results[0]["traffic"][name]
    assert min_traffic <= traffic < 1.4 * min_traffic < gloo_traffic


def test_ddp_gradients_match_gloo(rank_results):
    for results in rank_results:
        torch.testing.assert_close(*results["gradients"])


def test_experts_on_both_hosts_match_those_of_one_rank(rank_results):
    for results in rank_results:
        torch.testing.assert_close(*results["experts"], rtol=1e-4, atol=1e-3)


def test_killed_rank_raises_on_both_hosts(rank_results):
    assert [results["error_type"] for results in rank_results] == ["PeerLostError"] * 3
