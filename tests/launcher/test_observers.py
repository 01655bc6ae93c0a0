"""The profiler callback and the log."""

import logging
import sys
import threading
import time

import numpy as np
import pytest

import pyhccl_aiv as aiv
from pyhccl_aiv import launcher, mock
from pyhccl_aiv._native.launcher import is_observer_enabled

PLAN = aiv.explain("all_to_all", dtype="int32", size=20, rank=17, device="910_93", servers=2, count=5)
ARGS = PLAN.with_addresses(
    input=0xA0, output=0xB0, data=range(1, 21), flags=range(101, 121), info=7, tag=9
).args


@pytest.fixture
def launch(acl):
    stream = acl.create_stream()

    def launch(**options):
        launcher.launch(PLAN.kernel, ARGS, stream=stream, runtime="mock", **options)
        return stream

    yield launch
    launcher.set_profiler(None)


def test_profiler_receives_each_launch(launch):
    events = []
    assert launcher.set_profiler(events.append) is None
    before = time.monotonic_ns()
    stream = launch(timeout=30, communicator="world")
    after = time.monotonic_ns()
    assert launcher.set_profiler(None) == events.append
    launch()

    [event] = events
    assert (event.kernel, event.args, event.timeout_us, event.stream) == (
        PLAN.kernel,
        ARGS,
        30_000_000,
        stream,
    )
    assert (event.communicator, event.rank, event.tag, event.nbytes, event.num_blocks) == (
        "world",
        17,
        9,
        20,
        20,
    )
    assert event.flag_address == 118  # Slot 0, in the cross-node form.
    assert before <= event.begin_ns <= event.end_ns <= after


def test_profiler_receives_only_queued_launches(launch):
    events = []
    launcher.set_profiler(events.append)
    for function, queued in (("aclrtLaunchKernelWithHostArgs", 0), ("aclmdlRICaptureGetInfo", 1)):
        with mock.fail(function, 507000), pytest.raises(aiv.HcclError):
            launch()
        assert len(events) == queued


def test_profiler_runs_on_launching_thread_and_can_launch(launch):
    threads = []

    def profiler(event):
        threads.append(threading.current_thread())
        launch()

    launcher.set_profiler(profiler)
    thread = threading.Thread(target=lambda: (launcher.register(runtime="mock"), launch()))
    thread.start()
    thread.join()
    assert threads == [thread]


def test_profiler_exception_does_not_fail_the_launch(launch, monkeypatch):
    reports = []
    monkeypatch.setattr(sys, "unraisablehook", reports.append)
    launcher.set_profiler(lambda event: 1 / 0)
    launch()
    assert [report.exc_type for report in reports] == [ZeroDivisionError]
    with pytest.raises(TypeError, match="callable"):
        launcher.set_profiler("print")


def test_keyboard_interrupt_in_profiler_reaches_the_caller(launch):
    def profiler(event):
        raise KeyboardInterrupt

    launcher.set_profiler(profiler)
    with pytest.raises(KeyboardInterrupt):
        launch()
        time.sleep(5)


def test_log_follows_later_level_changes(launch, caplog):
    launch()
    assert not caplog.messages
    with caplog.at_level(logging.INFO):
        launch(timeout=5)
    [line] = caplog.messages
    assert line.startswith(
        "launched aiv_all_to_all_int32_t: timeout_us=5000000 input=0xa0 output=0xb0 rank=17"
    )
    with caplog.at_level(logging.DEBUG, "pyhccl_aiv"):
        launch()
    assert "buffersOut=[0x76, 0x7," in caplog.messages[2]


@pytest.mark.parametrize("logger_name", [None, "pyhccl_aiv", "pyhccl_aiv.launcher"])
def test_observer_is_enabled_only_while_the_level_logs_launches(launch, caplog, logger_name):
    for _ in range(100):  # Enough for the interpreter to specialize the assignment in `setLevel`.
        with caplog.at_level(logging.INFO, logger_name):
            launch()
            assert is_observer_enabled()
            logging.disable(logging.INFO)
            launch()
            assert not is_observer_enabled()
            logging.disable(logging.NOTSET)
            launch()
        launch()
        assert not is_observer_enabled()
    assert len(caplog.messages) == 200


def test_registration_logs_each_path(acl, caplog):
    launcher.unregister(runtime="mock")
    with caplog.at_level(logging.INFO):
        launcher.register(runtime="mock")
    assert {line.split()[-1].rpartition("/")[2] for line in caplog.messages} == {
        k.binary for k in aiv.kernels()
    }


def test_profiler_receives_launches_at_interpreter_exit(run_python):
    """The exiting thread's launches are all reported, and a daemon thread that is launching does no harm."""
    done = run_python("""
        import atexit, threading
        atexit.register(lambda: launch("at exit"))  # Registered before ours, so it runs after.
        import pyhccl_aiv as aiv
        plan = aiv.explain("all_gather", dtype="half", size=2, count=1)
        has_daemon_event = threading.Event()

        def launch(name):
            aiv.launcher.register(runtime="mock")
            aiv.launcher.launch(plan.kernel, plan.args, communicator=name, runtime="mock")

        def launch_forever():
            while True:
                launch("daemon")

        def profiler(event):
            has_daemon_event.set() if event.communicator == "daemon" else print(event.communicator)

        aiv.launcher.set_profiler(profiler)
        threading.Thread(target=launch_forever, daemon=True).start()
        has_daemon_event.wait()
    """)
    assert done.stdout == "at exit\n"


def test_communicator_launches_reach_profiler_and_log():
    def main(comm):
        events, lines, handler = [], [], logging.Handler()
        handler.emit = lambda record: lines.append(record.getMessage())
        logging.root.addHandler(handler)
        values = np.ones(8, np.float32)
        comm.all_reduce(values)
        logging.root.setLevel(logging.INFO)
        aiv.launcher.set_profiler(events.append)
        thread = threading.Thread(target=comm.all_reduce, args=(values,))
        thread.start()
        thread.join()
        aiv.launcher.set_profiler(None)
        [event], [line] = events, lines
        return event.kernel.name, event.rank, event.nbytes, line.startswith(f"launched {event.kernel}")

    assert aiv.spawn(main, 2, runtime="mock") == [
        ("aiv_all_reduce_float", rank, 32, True) for rank in range(2)
    ]
