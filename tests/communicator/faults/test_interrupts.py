"""Ctrl-C and other signals while a rank is blocked."""

import contextlib
import os
import signal
import sys
import threading
import time

import pytest

import pyhccl_aiv as aiv
from tests.communicator.faults.checks import (
    MAX_DETECTION_SECONDS,
    assert_broken,
    expect_failure,
    generate_variants,
    label_case,
    recreate_communicator,
)
from tests.communicator.faults.steps import COLLECTIVES, Call, Step
from tests.support.waiting import wait_until


@contextlib.contextmanager
def send_sigint(handler=signal.default_int_handler):
    """Sends SIGINT once the block releases the GIL, as it does when it waits. Yields a list for the time."""
    signal.signal(signal.SIGINT, handler)
    sys.setswitchinterval(1000)
    entered, sent_at = threading.Event(), []

    def send():
        entered.wait()
        sent_at.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    sender = threading.Thread(target=send)
    sender.start()
    entered.set()
    yield sent_at
    sender.join()


def interrupt(action):
    with send_sigint() as sent_at, pytest.raises(KeyboardInterrupt):
        action()
    assert time.monotonic() - sent_at[0] < MAX_DETECTION_SECONDS


def expect_interruption(make_blocking_call):
    """`make_blocking_call(comm)` returns the function in which rank 0 blocks."""
    comm = recreate_communicator()
    if comm.rank == 0:
        interrupt(make_blocking_call(comm))
        assert comm.broken
    else:
        wait_until(lambda: comm.broken)
        assert comm.failure_origin == 0
    assert_broken(comm, aiv.PeerLostError, "rank 0 .*interrupted by KeyboardInterrupt\\.")


@pytest.mark.ranks(2, timeout=60)
@pytest.mark.usefixtures("either_mode")
def test_ctrl_c_in_a_call_interrupts_it_and_notifies_peers():
    def make_blocking_call(comm, step):
        call = Call(comm, step)
        return call.start() if step.is_async else call.start

    for step in generate_variants(COLLECTIVES):
        with label_case(step):
            expect_interruption(lambda comm, step=step: make_blocking_call(comm, step))


@pytest.mark.ranks(2, timeout=60)
def test_ctrl_c_behind_a_background_call_interrupts_the_wait():
    def make_blocking_call(comm, action_name):
        work = comm.barrier(async_op=True)
        wait_until(lambda: comm.history()[-1].status == "running")
        actions = {"wait": work.wait, "call": comm.barrier, "close": comm.close}
        return actions.get(action_name, lambda: comm.all_reduce(None))

    for action_name in ["wait", "call", "rejection", "close"]:
        with label_case(action_name):
            expect_interruption(lambda comm, action_name=action_name: make_blocking_call(comm, action_name))


@pytest.mark.ranks(3, timeout=60)
def test_ctrl_c_raises_peer_lost_on_a_peer_in_the_same_call(comm):
    call = Call(comm, Step("all_gather"))
    if comm.rank == 0:
        interrupt(call.start)
    elif comm.rank == 2:
        wait_until(lambda: comm.broken)
    assert "rank 0 was interrupted by KeyboardInterrupt" in str(expect_failure(call, aiv.PeerLostError))


@pytest.mark.ranks(2, timeout=60)
def test_handler_that_returns_leaves_the_call_running(comm, tmp_path):
    def handler(*_):
        assert comm.history()[-1].status == "running"
        with pytest.raises(aiv.HcclError, match="already in a call"):
            comm.barrier()
        (tmp_path / "handled").touch()

    call = Call(comm, Step("all_reduce"))
    if comm.rank == 1:
        wait_until((tmp_path / "handled").exists)
    with send_sigint(handler) if comm.rank == 0 else contextlib.nullcontext():
        call.run()
    call.run()


@pytest.mark.ranks(2, timeout=60)
def test_handler_may_close_the_communicator(comm):
    call = Call(comm, Step("all_reduce"))
    if comm.rank == 1:
        wait_until(lambda: comm.broken)
    with send_sigint(lambda *_: comm.close()) if comm.rank == 0 else contextlib.nullcontext():
        assert "rank 0 aborted: it closed the communicator" in str(expect_failure(call, aiv.PeerLostError))
