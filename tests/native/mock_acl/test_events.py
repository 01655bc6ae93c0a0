import os
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_uint32, c_void_p

import pytest

from pyhccl_aiv import mock
from tests.native.mock_acl.runtime import pack_words
from tests.support.waiting import wait_until

RELAXED = 2
STREAM_TIMEOUT, EVENT_TIMEOUT = 507046, 507047


def is_complete(acl, event):
    return acl.get_output("aclrtQueryEventStatus", event, ctype=c_uint32) == 1


def is_blocked(acl, stream):
    return acl.unchecked.aclrtSynchronizeStreamWithTimeout(stream, 20) == STREAM_TIMEOUT


def order_streams(acl, first, second):
    """Makes `second` wait for the tasks of `first`, and returns the event."""
    event = acl.create_event()
    acl.aclrtRecordEvent(event, first)
    acl.aclrtStreamWaitEvent(second, event)
    return event


def test_invalid_event_calls_return_cann_codes(acl):
    codes, output = acl.unchecked, byref(c_void_p())
    assert codes.aclrtCreateEventExWithFlag(output, 1) == 107002
    stream = acl.open_stream()
    assert [codes.aclrtCreateEventExWithFlag(output, flags) for flags in (0, 0x80)] == [107000] * 2
    assert codes.aclrtStreamWaitEvent(stream, acl.create_event(8)) == 207000
    event = acl.create_event()
    assert [codes.aclrtSynchronizeEventWithTimeout(event, ms) for ms in (0, -2)] == [107000] * 2
    assert codes.aclrtRecordEvent(None, stream) == codes.aclrtQueryEventStatus(event, None) == 100000
    acl.aclrtSetDevice(1)
    assert codes.aclrtRecordEvent(event, stream) == codes.aclrtStreamWaitEvent(stream, event) == 107003
    assert [codes.aclrtDestroyEvent(event) for _ in range(2)] == [0, 107017]


def test_unrecorded_event_is_complete_and_blocks_nothing(acl):
    stream, other, event = acl.open_stream(), acl.open_stream(), acl.create_event()
    assert is_complete(acl, event)
    acl.aclrtSynchronizeEventWithTimeout(event, -1)
    acl.aclrtStreamWaitEvent(stream, event)
    with mock.block_stream(other):
        acl.aclrtRecordEvent(event, other)
        acl.aclrtSynchronizeStream(stream)


def test_wait_binds_to_the_latest_record_and_survives_destruction(acl):
    producer, consumer, log = acl.open_stream(), acl.open_stream(), acl.allocate()
    with mock.block_stream(producer):
        acl.launch_kernel("append", producer, log, 1)
        event = order_streams(acl, producer, consumer)
        acl.launch_kernel("append", consumer, log, 2)
        assert not is_complete(acl, event)
        assert acl.unchecked.aclrtSynchronizeEventWithTimeout(event, 5) == EVENT_TIMEOUT
        acl.aclrtRecordEvent(event, None)
        acl.aclrtSynchronizeEventWithTimeout(event, -1)
        assert is_complete(acl, event)
        acl.aclrtDestroyEvent(event)
        assert is_blocked(acl, consumer)
    acl.aclrtSynchronizeStream(consumer)
    assert acl.read_words(log, 3) == [2, 1, 2]


def test_record_covers_only_earlier_tasks(acl):
    stream, log, event = acl.open_stream(), acl.allocate(), acl.create_event()
    acl.launch_kernel("append", stream, log, 1)
    acl.aclrtRecordEvent(event, stream)
    acl.launch_kernel("never_end", stream, 0)
    wait_until(lambda: is_complete(acl, event))
    assert acl.read_words(log, 2) == [1, 1]


def test_waiters_of_an_aborted_stream_stay_blocked_until_aborted(acl):
    producer, consumer, log = acl.open_stream(), acl.open_stream(), acl.allocate()
    acl.launch_kernel("never_end", producer, 0)
    event = order_streams(acl, producer, consumer)
    acl.launch_kernel("append", consumer, log, 1)
    host_wait = ThreadPoolExecutor().submit(acl.unchecked.aclrtSynchronizeEventWithTimeout, event, -1)
    assert is_blocked(acl, consumer)
    acl.aclrtStreamAbort(producer)
    assert host_wait.result() in (107023, 0)  # 0 if the thread started only after the abort.
    acl.aclrtSynchronizeStream(producer)
    assert is_blocked(acl, consumer)
    acl.aclrtStreamAbort(consumer)
    assert acl.run_kernel("append", consumer, log, 2) == 0
    assert acl.read_words(log, 2) == [1, 2]


def test_event_reports_a_fault_only_in_stop_mode(acl):
    stream, event = acl.open_stream(), acl.create_event()
    for mode, expected in [(0, 0), (1, 507035)]:
        acl.aclrtSetStreamAttribute(stream, 1, pack_words(mode, 0))
        with mock.block_stream(stream):
            acl.launch_kernel("append", stream, 0, 1)
            acl.aclrtRecordEvent(event, stream)
        assert acl.unchecked.aclrtSynchronizeEventWithTimeout(event, -1) == expected
        assert acl.unchecked.aclrtQueryEventStatus(event, byref(c_uint32())) == expected
        assert acl.unchecked.aclrtSynchronizeStream(stream) == 507035


def test_captured_event_joins_a_side_stream_to_the_graph(acl):
    origin, side, log = acl.open_stream(), acl.open_stream(), acl.allocate()
    codes = acl.unchecked
    acl.aclmdlRICaptureBegin(origin, RELAXED)
    acl.launch_kernel("append", origin, log, 1)
    event = order_streams(acl, origin, side)
    assert acl.get_capture_info(side) == acl.get_capture_info(origin)
    assert codes.aclrtSynchronizeStream(side) == 107027
    assert codes.aclrtQueryEventStatus(event, byref(c_uint32())) == 107028
    assert codes.aclrtSynchronizeEventWithTimeout(event, 1) == 107028
    assert codes.aclrtStreamWaitEvent(None, event) == 107031
    assert codes.aclmdlRICaptureEnd(side, byref(c_void_p())) == 107036
    acl.launch_kernel("append", side, log, 2)
    order_streams(acl, side, origin)
    acl.launch_kernel("append", origin, log, 3)
    graph = acl.get_output("aclmdlRICaptureEnd", origin)

    assert acl.get_capture_info(side) == (0, None)
    assert is_complete(acl, event)
    for _ in range(2):
        acl.aclmdlRIExecuteAsync(graph, origin)
    acl.aclrtSynchronizeStream(origin)
    assert acl.read_words(log, 7) == [6, 1, 2, 3, 1, 2, 3]


@pytest.mark.parametrize("joins_early", [False, True])
def test_capture_with_an_unjoined_stream_fails_and_ends(acl, joins_early):
    origin, side, log = acl.open_stream(), acl.open_stream(), acl.allocate()
    acl.aclmdlRICaptureBegin(origin, RELAXED)
    order_streams(acl, origin, side)
    if joins_early:
        order_streams(acl, side, origin)
    acl.launch_kernel("append", side, log, 1)
    assert acl.unchecked.aclmdlRICaptureEnd(origin, byref(c_void_p())) == 107025
    assert acl.run_kernel("append", side, log, 2) == acl.run_kernel("append", origin, log, 3) == 0
    assert acl.read_words(log, 3) == [2, 2, 3]
    assert mock.resources().graphs == 0


def test_capturing_stream_cannot_wait_for_a_record_outside_its_capture(acl):
    first, second, event = acl.open_stream(), acl.open_stream(), acl.create_event()
    acl.aclmdlRICaptureBegin(first, RELAXED)
    acl.aclrtStreamWaitEvent(first, event)
    acl.aclrtRecordEvent(event, second)
    acl.aclrtSynchronizeStream(second)
    assert acl.unchecked.aclrtStreamWaitEvent(first, event) == 107024
    assert acl.get_capture_info(first)[0] == 1

    acl.aclmdlRICaptureBegin(second, RELAXED)
    acl.aclrtRecordEvent(event, second)
    assert acl.unchecked.aclrtStreamWaitEvent(first, event) == 107032
    for stream in (first, second):
        assert acl.unchecked.aclmdlRICaptureEnd(stream, byref(c_void_p())) == 507903


@pytest.mark.parametrize(
    ("strict", "blocks", "is_concurrent"), [(1, (24, 24), True), (1, (24, 25), False), (0, (48, 48), True)]
)
def test_strict_kernel_starts_only_when_enough_cores_are_free(acl, strict, blocks, is_concurrent):
    os.environ["PYHCCL_AIV_MOCK_STRICT"] = str(strict)
    first, second, gate, log = acl.open_stream(), acl.open_stream(), acl.allocate(), acl.allocate()
    acl.launch_kernel("await_gate", first, gate, blocks=blocks[0])
    acl.launch_kernel("append", second, log, 1, blocks=blocks[1])
    if is_concurrent:
        acl.aclrtSynchronizeStream(second)
    else:  # The earlier launch has the cores, although the host waits only for the later one.
        assert is_blocked(acl, second)
        assert acl.run_kernel("append", acl.open_stream(1), gate + 64, 1, blocks=48) == 0
        acl.aclrtSetDevice(0)
    acl.aclrtStreamAbort(first)
    acl.aclrtSynchronizeStream(second)
    assert acl.read_words(log, 2) == [1, 1]
