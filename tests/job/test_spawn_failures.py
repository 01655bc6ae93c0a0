import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import pyhccl_aiv as aiv
from pyhccl_aiv._job.spawning import run_ranks
from tests.support.waiting import has_exited, wait_until


def test_root_cause_is_raised_with_rank_and_traceback():
    def main(comm):
        if comm.rank == 2:
            raise KeyError("missing")
        comm.barrier()

    with pytest.raises(KeyError, match="rank 2 of 4") as caught:
        aiv.spawn(main, 4)
    assert (caught.value.args, caught.value.rank) == (("missing",), 2)
    assert 'raise KeyError("missing")' in str(caught.value.__cause__)
    assert "_job/" not in str(caught.value.__cause__)


def test_late_root_cause_precedes_secondary_failures(tmp_path):
    def main(comm):
        if comm.rank == 1:
            comm.close()
            wait_until((tmp_path / "lost").exists)
            time.sleep(0.1)
            raise KeyError("slow")
        try:
            comm.barrier()
        except aiv.PeerLostError as error:
            (tmp_path / "lost").touch()
            raise RuntimeError("wrapped") from error

    with pytest.raises(KeyError, match="slow"):
        aiv.spawn(main, 2)


def test_rejected_call_is_root_cause_of_peer_mismatch():
    with pytest.raises(ValueError, match="rank 1 of 3"):
        aiv.spawn(
            lambda comm: comm.all_to_all_v(np.zeros(3), [1, 1, -1 if comm.rank == 1 else 1], [1] * 3), 3
        )


def test_peers_receive_abort_reason():
    def main(comm):
        if comm.rank == 0:
            raise KeyError("the reason")
        with pytest.raises(aiv.PeerLostError) as caught:
            comm.barrier()
        return str(caught.value)

    outcome = run_ranks(main, 2)
    assert [failure.rank for failure in outcome.failures] == [0]
    assert "KeyError: 'the reason'" in outcome.results[1]


@pytest.mark.parametrize(
    ("exit_rank", "text"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "was killed by SIGKILL"),
        (lambda: os._exit(3), "exited with status 3"),
        (lambda: os._exit(0), "exited before its function returned"),
        (lambda: sys.exit(4), "exited with status 4"),
        (lambda: signal.raise_signal(signal.SIGINT), "raised KeyboardInterrupt"),
    ],
)
def test_exited_rank_is_root_cause(exit_rank, text):
    with pytest.raises(aiv.PeerLostError, match=f"^rank 1 of 3 {text}") as caught:
        aiv.spawn(lambda comm: exit_rank() if comm.rank == 1 else comm.barrier(), 3)
    assert caught.value.rank == 1


def test_rank_that_ignores_sigterm_is_killed():
    def main(comm):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        comm.barrier()
        if comm.rank == 0:
            raise KeyError(comm.rank)
        time.sleep(1000)

    assert [failure.rank for failure in run_ranks(main, 2).failures] == [0]


class ShapeError(Exception):
    def __init__(self, rows, columns=None):
        super().__init__(f"{rows} by {columns}")
        self.rows = rows


def raise_error(error):
    raise error


def test_exception_with_custom_constructor_keeps_type_and_message():
    with pytest.raises(ShapeError) as caught:
        aiv.spawn(lambda comm: raise_error(ShapeError(2, 3)), 1)
    assert (str(caught.value), caught.value.rows) == ("2 by 3", 2)


def test_unpicklable_exception_is_described():
    with pytest.raises(aiv.PeerLostError, match=r"rank 0 of 1 raised KeyError: <unlocked _thread\.lock"):
        aiv.spawn(lambda comm: raise_error(KeyError(threading.Lock())), 1)


def test_unpicklable_result_raises_type_error():
    with pytest.raises(TypeError, match=r"result cannot be sent back.*lock"):
        aiv.spawn(lambda comm: threading.Lock(), 2)


def test_killed_fork_server_raises_and_ends_ranks(tmp_path):
    def main(comm):
        (tmp_path / str(os.getpid())).touch()
        comm.barrier()
        if comm.rank == 0:
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(1000)

    with pytest.raises(aiv.PeerLostError, match="runs the ranks was killed by SIGKILL"):
        aiv.spawn(main, 2)
    wait_until(lambda: all(map(has_exited, [int(path.name) for path in tmp_path.iterdir()])))


SLEEPING_SCRIPT = """
    def main(comm):
        try:
            print(os.getpid(), os.getppid())
            time.sleep(1000)
        finally:
            print("cleaned up")
    aiv.spawn(main, 2)
"""


@pytest.mark.parametrize(("number", "output"), [(signal.SIGINT, "cleaned up\n" * 2), (signal.SIGKILL, "")])
def test_signal_to_caller_ends_ranks(write_program, start_command, number, output):
    caller = start_command(sys.executable, write_program(SLEEPING_SCRIPT))
    pids = [int(pid) for _ in range(2) for pid in caller.stdout.readline().split()]
    caller.send_signal(number)
    assert caller.communicate(timeout=60)[0] == output
    assert caller.returncode == -number
    wait_until(lambda: all(map(has_exited, pids)))


def test_unawaited_failure_is_raised():
    def main(comm):
        comm.all_reduce(np.ones(2 + comm.rank), async_op=True)

    with pytest.raises(aiv.MismatchError, match=r"(?s)all_reduce \(call 1\).*never waited"):
        aiv.spawn(main, 2)


def test_awaited_failure_does_not_fail_job():
    def main(comm):
        with pytest.raises(aiv.MismatchError):
            comm.all_reduce(np.ones(2 + comm.rank), async_op=True).wait()
        return comm.rank

    assert aiv.spawn(main, 2) == [0, 1]
