from concurrent.futures import ThreadPoolExecutor
from ctypes import CFUNCTYPE, byref, c_uint32, c_uint64, c_void_p

import pytest

from pyhccl_aiv import mock

GLOBAL, THREAD_LOCAL, RELAXED = range(3)


def test_captured_tasks_run_only_when_replayed(acl):
    stream, other = acl.open_stream(), acl.open_stream()
    log, copy = acl.allocate(), acl.allocate()
    assert acl.get_capture_info(stream) == (0, None)
    acl.aclmdlRICaptureBegin(stream, RELAXED)
    acl.launch_kernel("append", stream, log, 6)
    acl.aclrtCacheLastTaskExtendInfo(b"label", 5)
    acl.aclrtMemcpyAsync(copy, 32, log, 32, 3, stream)
    info = acl.get_capture_info(stream)
    graph = acl.get_output("aclmdlRICaptureEnd", stream)
    assert info == (1, graph)
    acl.aclrtSynchronizeStream(stream)
    assert acl.read_words(log) == [0]

    acl.aclmdlRIExecuteAsync(graph, stream)
    acl.aclrtSynchronizeStream(stream)
    acl.aclmdlRIExecuteAsync(graph, other)
    acl.aclmdlRIExecuteAsync(graph, other)
    acl.aclmdlRIDestroy(graph)
    assert acl.read_words(copy, 4) == [3, 6, 6, 6]
    assert acl.unchecked.aclmdlRIExecuteAsync(graph, stream) == acl.unchecked.aclmdlRIDestroy(graph) == 107017
    assert acl.unchecked.aclrtCacheLastTaskExtendInfo(b"label", 5) == 507000
    assert acl.unchecked.aclrtCacheLastTaskExtendInfo(b"label", 0) == 107000


def test_invalid_capture_calls_return_cann_codes(acl):
    stream = acl.open_stream()
    code, out, block = acl.unchecked, byref(c_void_p()), acl.allocate()
    assert code.aclmdlRICaptureBegin(None, 0) == code.aclmdlRICaptureGetInfo(None, out, None) == 100000
    assert code.aclmdlRICaptureGetInfo(stream, None, None) == 100000
    assert code.aclmdlRICaptureBegin(stream, 3) == code.aclmdlRICaptureEnd(stream, None) == 107000
    assert code.aclmdlRICaptureEnd(stream, out) == 107029

    acl.aclmdlRICaptureBegin(stream, RELAXED)
    _, graph = acl.get_capture_info(stream)
    assert code.aclmdlRICaptureBegin(stream, 0) == code.aclrtSynchronizeStream(stream) == 107027
    assert code.aclrtStreamQuery(stream, out) == code.aclrtDestroyStream(stream) == 107027
    assert code.aclmdlRIExecuteAsync(graph, stream) == 107027
    assert code.aclmdlRIExecuteAsync(graph, None) == code.aclmdlRIDestroy(graph) == 107026
    assert code.aclrtMemcpyAsync(block, 8, bytes(8), 8, 1, stream) == 107000
    acl.aclmdlRICaptureEnd(stream, out)

    acl.aclmdlRICaptureBegin(stream, RELAXED)
    acl.aclrtStreamAbort(stream)
    assert acl.get_capture_info(stream)[0] == 2
    assert acl.try_launch("append", stream, block, 1) == code.aclmdlRICaptureEnd(stream, out) == 507903

    acl.aclrtSetDevice(1)
    assert code.aclmdlRIExecuteAsync(graph, None) == code.aclmdlRIDestroy(graph) == 107004
    assert mock.resources().graphs == 1
    acl.aclrtResetDevice(0)
    assert mock.resources().graphs == 0


@pytest.mark.parametrize(
    ("mode", "here", "elsewhere", "ending"),
    [(GLOBAL, 107030, 107030, 107038), (THREAD_LOCAL, 107030, 0, 107038), (RELAXED, 0, 0, 0)],
)
def test_capture_mode_restricts_synchronous_copies_and_threads(acl, mode, here, elsewhere, ending):
    stream = acl.open_stream()
    block = acl.allocate()
    acl.aclmdlRICaptureBegin(stream, mode)
    assert acl.unchecked.aclrtMemcpy(block, 8, bytes(8), 8, 1) == here

    def in_another_thread():
        acl.aclrtSetDevice(0)
        return acl.unchecked.aclrtMemset(block, 8, 0, 8), acl.unchecked.aclmdlRICaptureEnd(
            stream, byref(c_void_p())
        )

    assert ThreadPoolExecutor().submit(in_another_thread).result() == (elsewhere, ending)
    acl.aclrtMemset(block, 8, 0, 8)


@pytest.mark.parametrize(
    ("thread_mode", "capturing_thread", "other_thread"),
    [(GLOBAL, 107041, 107041), (THREAD_LOCAL, 107041, 0), (RELAXED, 0, 0)],
)
def test_thread_mode_selects_the_captures_that_forbid_copies(
    acl, thread_mode, capturing_thread, other_thread
):
    stream, other_stream, block = acl.open_stream(), acl.open_stream(), acl.allocate()
    acl.aclmdlRICaptureBegin(stream, GLOBAL)

    def copy_pageable_memory():
        acl.aclrtSetDevice(0)
        mode = c_uint32(thread_mode)
        acl.aclmdlRICaptureThreadExchangeMode(byref(mode))
        assert mode.value == GLOBAL
        return acl.unchecked.aclrtMemcpyAsync(block, 8, bytes(8), 8, 1, other_stream)

    assert copy_pageable_memory() == capturing_thread
    assert ThreadPoolExecutor().submit(copy_pageable_memory).result() == other_thread
    assert acl.unchecked.aclmdlRICaptureThreadExchangeMode(byref(c_uint32(3))) == 107000


def test_host_function_runs_in_stream_order_and_in_each_replay(acl):
    stream, log, calls = acl.open_stream(), acl.allocate(), []
    function = CFUNCTYPE(None, c_void_p)(lambda tag: calls.append((tag, c_uint64.from_address(log).value)))
    with mock.block_stream(stream):
        acl.aclrtLaunchHostFunc(stream, function, 1)
        assert acl.unchecked.aclrtSynchronizeStreamWithTimeout(stream, 5) == 507046
        assert calls == []
    acl.aclmdlRICaptureBegin(stream, GLOBAL)
    acl.launch_kernel("append", stream, log, 0)
    acl.aclrtLaunchHostFunc(stream, function, 2)
    graph = acl.get_output("aclmdlRICaptureEnd", stream)
    for _ in range(2):
        acl.aclmdlRIExecuteAsync(graph, stream)
    acl.aclrtSynchronizeStream(stream)
    assert calls == [(1, 0), (2, 1), (2, 2)]
    assert acl.unchecked.aclrtLaunchHostFunc(stream, None, None) == 107000
