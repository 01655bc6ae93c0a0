"""An unchanged torchrun program runs under `run`, `spawn` and the `ranks` marker."""

import concurrent.futures
import multiprocessing
import os
import socket
import sys
import time

import psutil
import pytest

import pyhccl_aiv as aiv

TORCHRUN_SCRIPT = """
    import os
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    x = torch.tensor([int(os.environ["LOCAL_RANK"]) + 1])
    dist.all_reduce(x)
    if dist.get_rank() == 1:
        print(x.item(), dist.is_torchelastic_launched())
    dist.destroy_process_group()
"""


def list_listening_addresses(process):
    connections = process.net_connections("inet")
    return [connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN]


def test_torchrun_script_runs_under_run_command(write_script, run_command):
    assert run_command("pyhccl-aiv", "run", "-n", 2, write_script(TORCHRUN_SCRIPT)).stdout == "3 True\n"


@pytest.fixture
def default_interface(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)


@pytest.mark.ranks(2)
def test_groups_reinitialize_and_listen_on_loopback(comm, default_interface):
    import torch
    import torch.distributed as dist

    import pyhccl_aiv.torch  # noqa: F401

    job_url = f"tcp://{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}?rank={comm.rank}&world_size=2"
    cases = [("gloo", None)] * 3 + [("aiv", None)] * 2 + [("gloo", job_url)]
    for iteration, (backend, url) in enumerate(cases):
        if iteration % 2 == comm.rank:  # The other rank would read the previous group's keys.
            time.sleep(0.1)
        dist.init_process_group(backend, url)
        x = torch.tensor([dist.get_rank() + iteration])
        dist.all_reduce(x)
        assert x.item() == 1 + 2 * iteration
        if iteration == 0:
            processes = psutil.Process().parent().children()
            addresses = [address for process in processes for address in list_listening_addresses(process)]
            assert len(addresses) >= 3  # The store, and Gloo on each rank.
            assert set(addresses) <= {"127.0.0.1", "::1"}
            assert os.environ["GLOO_SOCKET_IFNAME"] == "lo"
            dist.barrier()
        dist.destroy_process_group()

    # A program may choose its own port, where its rank 0 starts a server.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        os.environ["MASTER_PORT"] = str(port)
        # `env://` reuses this server, and so does not listen on every interface.
        server = dist.TCPStore(
            "127.0.0.1", port, 1, True, multi_tenant=True, master_listen_fd=os.dup(listener.fileno())
        )
        store, _, _ = next(dist.rendezvous("env://", 0, 1))
        store.set("key", "value")
        assert server.get("key") == b"value"
        assert "TORCHELASTIC_USE_AGENT_STORE" not in os.environ


def test_nested_jobs_get_their_own_variables_and_load_no_torch(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", "/outer/error.json")
    monkeypatch.setenv("GROUP_RANK", "5")

    def describe_rank(comm):
        assert "torch" not in sys.modules
        assert "TORCHELASTIC_ERROR_FILE" not in os.environ
        assert (os.environ["MASTER_ADDR"], os.environ["GROUP_RANK"]) == ("127.0.0.1", "0")
        assert os.environ["RANK"] == os.environ["LOCAL_RANK"] == str(comm.rank)
        assert os.environ["WORLD_SIZE"] == os.environ["LOCAL_WORLD_SIZE"] == str(comm.size)
        assert len(psutil.Process().parent().children()) == comm.size  # No store has started.
        comm.barrier()
        return os.environ["MASTER_PORT"]

    outer = aiv.spawn(lambda comm: (describe_rank(comm), aiv.spawn(describe_rank, 3)), 2)
    assert outer[0][0] == outer[1][0]
    for outer_port, inner_ports in outer:
        assert len(set(inner_ports)) == 1
        assert outer_port not in inner_ports


@pytest.mark.ranks(1)
def test_multiprocessing_child_does_not_expect_agent_store():
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(os.getenv, "TORCHELASTIC_USE_AGENT_STORE").result() is None
    assert os.environ["TORCHELASTIC_USE_AGENT_STORE"] == "True"


def test_job_runs_without_loopback(write_program, run_command):
    if run_command("unshare", "-rn", "true", status=None).returncode:
        pytest.skip("needs user namespaces")
    path = write_program("aiv.init().barrier()")
    assert run_command("unshare", "-rn", "pyhccl-aiv", "run", "-n", 2, path).stderr == ""
