import os
import signal
import socket
import sys

import pytest

import pyhccl_aiv as aiv
from pyhccl_aiv._job.rendezvous import (
    create_token,
    exchange_control_block,
    get_host_identity,
    get_socket_address,
)
from tests.support.waiting import wait_until

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")


def get_rendezvous_error(*arguments):
    with pytest.raises(aiv.HcclError) as caught:
        exchange_control_block(*arguments)
    return caught.value


def test_shortest_timeout_names_missing_rank_on_every_rank():
    name = create_token()
    errors = aiv.spawn(
        lambda comm: get_rendezvous_error(name, 10 + comm.rank, [10, 11, 12], [200, 1][comm.rank]), 2
    )
    for rank, error in enumerate(errors, 10):
        assert isinstance(error, aiv.CollectiveTimeout)
        assert str(error).startswith(f"rank {rank}: waited 1 s for rank 12 to join")


def test_client_without_root_times_out():
    assert str(get_rendezvous_error(create_token(), 1, [0, 1], 0.05)).startswith(
        "rank 1: waited 0.05 s for rank 0 to join"
    )


@pytest.mark.ranks(1)
def test_failed_rendezvous_leaks_no_descriptor():
    before = os.listdir("/proc/self/fd")
    error = get_rendezvous_error(create_token(), 0, [0, 1], 0.01)
    assert isinstance(error, aiv.CollectiveTimeout)
    assert os.listdir("/proc/self/fd") == before


@pytest.mark.parametrize(
    ("ranks_and_sizes", "text"),
    [([(0, 2), (1, 3)], "expects 2 ranks on this host, but another expects 3"),
     ([(0, 3), (1, 3), (1, 3)], "two processes have rank 1")],
)  # fmt: skip
def test_inconsistent_ranks_all_raise_mismatch(ranks_and_sizes, text):
    def main(comm, name):
        rank, count = ranks_and_sizes[comm.rank]
        return get_rendezvous_error(name, rank, range(count), 100)

    for error in aiv.spawn(main, len(ranks_and_sizes), create_token()):
        assert isinstance(error, aiv.MismatchError)
        assert text in str(error)


def test_interrupted_client_is_reported_to_root():
    def main(comm, name):
        if comm.rank == 0:
            return str(get_rendezvous_error(name, 0, range(3), 100))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 1)
        with pytest.raises(KeyboardInterrupt):
            exchange_control_block(name, 1, range(3), 100)

    assert "rank 1 exited or aborted" in aiv.spawn(main, 2, create_token())[0]


def test_invalid_client_is_ignored():
    def main(comm, name):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as invalid_client:
            if comm.rank == 1:
                wait_until(lambda: invalid_client.connect_ex(get_socket_address(name)) == 0)
                invalid_client.send(b"hello?")
                assert socket.recv_fds(invalid_client, 100, 1)[:2] == (b"", [])
            exchange_control_block(name, comm.rank, range(2), 100)

    aiv.spawn(main, 2, create_token())


@needs_root
def test_root_rejects_client_of_another_user():
    def main(comm, name):
        if comm.rank == 1:
            os.seteuid(NOBODY)
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as unauthorized_client:
                wait_until(lambda: unauthorized_client.connect_ex(get_socket_address(name)) == 0)
                unauthorized_client.settimeout(100)
                assert socket.recv_fds(unauthorized_client, 100, 1)[:2] == (b"", [])
            os.seteuid(0)
        exchange_control_block(name, comm.rank, range(2), 200)

    aiv.spawn(main, 2, create_token())


@needs_root
def test_client_rejects_root_of_another_user():
    def main(comm, name):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as unauthorized_root:
            os.seteuid(NOBODY)
            unauthorized_root.bind(get_socket_address(name))
            unauthorized_root.listen()
            os.seteuid(0)
            return str(get_rendezvous_error(name, 1, range(2), 100))

    assert "another user's process" in aiv.spawn(main, 1, create_token())[0]


@pytest.mark.parametrize("namespace", ["--net", "--pid"])
def test_host_identity_differs_between_namespaces(run_command, namespace):
    show = [
        sys.executable,
        "-c",
        "from pyhccl_aiv._job.rendezvous import *; print(get_host_identity(), end='')",
    ]
    if run_command("unshare", "-rf", namespace, "true", status=None).returncode:
        pytest.skip("cannot make namespaces here")
    assert run_command("unshare", "-rf", *show).stdout == get_host_identity()
    assert run_command("unshare", "-rf", namespace, *show).stdout not in ("", get_host_identity())
