import ctypes
import random
import signal
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_uint32, c_uint64, c_void_p
from pathlib import Path

import pytest

from pyhccl_aiv import mock
from tests.native.mock_acl.runtime import pack_words
from tests.support.waiting import wait_until

TIMEOUT_S, TIMEOUT_US = 7, 8


def read_worker_statuses():
    tasks = Path("/proc/self/task").iterdir()
    try:
        return [status for task in tasks if "aclmock-worker" in (status := (task / "status").read_text())]
    except OSError:  # A thread ended meanwhile.
        return read_worker_statuses()


def test_tasks_run_in_order_past_a_full_queue(acl):
    stream = acl.open_stream()
    log, append = acl.allocate(8 * 5001), acl.get_function("append")
    for value in range(5000):
        acl.launch_kernel(append, stream, log, value)
    acl.aclrtDestroyStream(stream)
    assert acl.read_words(log, 5001) == [5000, *range(5000)]
    assert acl.unchecked.aclrtDestroyStream(stream) == 107017


def test_launch_is_asynchronous_and_continues_after_a_sync_timeout(acl):
    stream = acl.open_stream()
    gate, log = acl.allocate(), acl.allocate()
    acl.launch_kernel("await_gate", stream, gate)
    acl.launch_kernel("append", stream, log, 1)
    assert [acl.unchecked.aclrtSynchronizeStreamWithTimeout(stream, ms) for ms in (1, 5)] == [507046] * 2
    assert acl.take_message() == ""
    assert [acl.unchecked.aclrtSynchronizeStreamWithTimeout(stream, ms) for ms in (0, -2)] == [107000] * 2
    assert acl.get_output("aclrtStreamQuery", stream, ctype=c_uint32) == 1
    assert acl.run_kernel("append", None, log, 2) == 0
    acl.write_words(gate, 1)
    acl.aclrtSynchronizeStreamWithTimeout(stream, -1)
    assert acl.get_output("aclrtStreamQuery", stream, ctype=c_uint32) == 0
    assert acl.read_words(log, 3) == [2, 2, 1]


def test_worker_runs_unawaited_tasks_and_exits_when_idle(acl):
    first, second = acl.open_stream(), acl.open_stream()
    for _ in range(2):
        gate = acl.allocate()
        acl.launch_kernel("await_gate", first, gate)
        acl.launch_kernel("append", first, gate + 64, 8)
        wait_until(lambda gate=gate: acl.read_words(gate, 2) == [0, 1])
        (status,) = read_worker_statuses()
        blocked = int(status.split("SigBlk:")[1].split()[0], 16)
        assert all(blocked >> (number - 1) & 1 for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM))
        acl.launch_kernel("append", second, gate, 0)
        wait_until(lambda gate=gate: acl.read_words(gate + 64, 2) == [1, 8])
        wait_until(lambda: not read_worker_statuses())


def test_long_wait_uses_little_cpu_time(acl):
    stream = acl.open_stream()
    acl.launch_kernel("await_gate", stream, acl.allocate())
    start = time.process_time()
    for _ in range(25):
        assert acl.unchecked.aclrtSynchronizeStreamWithTimeout(stream, 20) == 507046
    assert time.process_time() - start < 0.2


def test_abort_cancels_tasks_and_fails_waiting_threads(acl):
    stream = acl.open_stream()
    gate, log = acl.allocate(), acl.allocate()

    def wait():
        acl.aclrtSetDevice(0)
        return acl.unchecked.aclrtSynchronizeStream(stream)

    for delay in (0.02, 0.2, 2, 10):  # An abort that comes before the wait has nobody to tell.
        acl.write_words(gate, 0, 0, 0)
        acl.launch_kernel("await_gate", stream, gate)
        acl.launch_kernel("append", stream, log, 1)
        waiter = ThreadPoolExecutor().submit(wait)
        wait_until(lambda: acl.read_words(gate, 2) == [0, 1])
        time.sleep(delay)
        acl.aclrtStreamAbort(stream)
        if waiter.result():
            break
    assert waiter.result() == 107023
    assert acl.run_kernel("append", stream, log, 2) == 0
    assert acl.read_words(gate, 3) + acl.read_words(log, 2) == [0, 1, 1, 1, 2]


def test_abort_needs_the_context_of_the_stream(acl):
    stream = acl.open_stream()
    assert ThreadPoolExecutor().submit(acl.unchecked.aclrtStreamAbort, stream).result() == 107002
    acl.aclrtSetDevice(1)
    assert acl.unchecked.aclrtStreamAbort(stream) == 107003


@pytest.mark.parametrize(
    ("kernel", "attributes", "seconds"),
    [
        ("await_gate", [(TIMEOUT_US, 1)], 0.0005),
        ("await_gate", [(TIMEOUT_US, 0), (TIMEOUT_US, 20001)], 0.0205),
        ("await_gate", [(TIMEOUT_US, 2**64 - 1)], 0.127),
        ("await_gate", [(TIMEOUT_S, 1)], 0.127),
        ("never_end", [], 0.127),
    ],
)
def test_timeouts_round_up_to_at_most_254_steps(acl, kernel, attributes, seconds):
    mock.imitate(timeout_interval_us=500)
    stream = acl.open_stream()
    gate = acl.allocate()
    start = time.monotonic()
    assert acl.run_kernel(kernel, stream, gate, attributes=attributes) == 507034
    assert time.monotonic() - start >= seconds
    assert acl.take_message().endswith(f"kernel {kernel} timed out after {seconds} s")
    assert acl.read_words(gate + 16) == [kernel == "await_gate"]


def test_zero_timeout_never_expires(acl):
    mock.imitate(timeout_interval_us=1)
    stream = acl.open_stream()
    acl.launch_kernel("never_end", stream, 0, attributes=[(TIMEOUT_US, 0)])
    assert acl.unchecked.aclrtSynchronizeStreamWithTimeout(stream, 30) == 507046


def test_fault_is_reported_once_and_later_tasks_run(acl):
    stream = acl.open_stream()
    log = acl.allocate()
    acl.launch_kernel("append", stream, 0, 1)
    acl.launch_kernel("append", stream, log, 2)
    wait_until(lambda: acl.read_words(log, 2) == [1, 2])
    assert acl.get_output("aclrtStreamQuery", stream, ctype=c_uint32) in (0, 1)
    assert [acl.unchecked.aclrtSynchronizeStream(stream) for _ in range(2)] == [507035, 0]
    assert acl.take_message() == "aclrtSynchronizeStream: kernel append faulted: no log there"


def test_stop_mode_fails_the_whole_context_until_reset(acl):
    stream = acl.open_stream()
    gate, log = acl.allocate(), acl.allocate()
    acl.aclrtSetStreamAttribute(stream, 1, pack_words(1, 0))
    assert acl.unchecked.aclrtSetStreamAttribute(stream, 1, pack_words(0, 0)) == 207000
    acl.launch_kernel("await_gate", stream, gate)
    acl.launch_kernel("append", stream, 0, 1)
    acl.launch_kernel("append", stream, log, 2)
    acl.write_words(gate, 1)
    assert [acl.unchecked.aclrtSynchronizeStream(each) for each in (stream, stream, None)] == [507035] * 3
    assert (
        acl.try_launch("append", None, log, 3)
        == acl.unchecked.aclrtStreamQuery(None, byref(c_uint32()))
        == 507035
    )
    acl.aclrtResetDevice(0)
    assert acl.run_kernel("append", acl.open_stream(), log, 4) == 0
    assert acl.read_words(log, 2) == [1, 4]


def test_stream_attributes_are_stored_and_stream_count_is_limited(acl):
    acl.open_stream()
    stream = acl.get_output("aclrtCreateStreamWithConfig", after=(99, 0xFF))
    acl.aclrtSetStreamAttribute(stream, 3, pack_words(77, 0))
    acl.aclrtSetStreamAttribute(stream, 4, pack_words(1, 0))
    assert [acl.get_output("aclrtGetStreamAttribute", stream, n, ctype=c_uint64) for n in range(1, 6)] == [
        0,
        0,
        77,
        1,
        7,
    ]
    assert [acl.unchecked.aclrtSetStreamAttribute(stream, n, pack_words(2, 0)) for n in (4, 6)] == [
        107000
    ] * 2
    results = [acl.unchecked.aclrtCreateStream(byref(c_void_p())) for _ in range(1982)]
    assert results == [0] * 1981 + [207008]  # With the default stream and the two above, 1984.
    acl.aclrtResetDevice(0)
    assert mock.resources().streams == 0


def test_invalid_launches_return_cann_codes(acl):
    stream = acl.open_stream()
    out, function = acl.allocate(), acl.get_function("describe_launch")
    launch, args = acl.unchecked.aclrtLaunchKernelWithHostArgs, pack_words(out)
    assert launch(None, 1, stream, None, args, 8, None, 0) == 100000
    assert launch(function, 1, stream, None, None, 8, None, 0) == 100000
    assert acl.try_launch(stream, stream, out, blocks=0) == acl.try_launch(function, function, out) == 107017
    for blocks, config, size, placeholders, count in [
        (0, None, 8, None, 0),
        (1, None, 0, None, 0),
        (1, None, 2**32, None, 0),
        (1, None, 2**32 - 1, None, 0),
        (1, None, 8, None, 1),
        (1, None, 8, struct.pack("<II", 0, 8), 1),
        (1, None, 8, struct.pack("<II", 1, 0), 1),
        (1, pack_words(0, 0), 8, None, 0),
    ]:
        assert launch(function, blocks, stream, config, args, size, placeholders, count) == 107000
    for attributes in ([(TIMEOUT_S, 1), (TIMEOUT_US, 1)], [(1, 2)], [(9, 2)], [(0, 0)], [(10, 0)]):
        assert acl.try_launch(function, stream, out, attributes=attributes) == 107000

    assert acl.run_kernel(function, stream, out, 0, blocks=0x10005, attributes=[(1, 0x101), (3, 7)]) == 0
    assert acl.read_words(out, 3) == [5, 48, 16]

    other = acl.open_stream(1)
    assert acl.try_launch(function, stream, out) == acl.unchecked.aclrtDestroyStream(stream) == 107003
    acl.aclrtSynchronizeStream(stream)
    assert acl.try_launch(function, other, out) == 107017
    assert acl.get_function("describe_launch") == function
    assert acl.run_kernel(function, other, out) == 0


def test_placeholders_point_into_the_arguments(acl):
    stream = acl.open_stream()
    out = acl.allocate()
    args = pack_words(out, 0, 8, 0, 1234)
    placeholder = struct.pack("<II", 8, 32)
    acl.aclrtLaunchKernelWithHostArgs(
        acl.get_function("copy_user"), 1, stream, None, args, 40, placeholder, 1
    )
    acl.aclrtSynchronizeStream(stream)
    assert acl.read_words(out) == [1234]


def test_unload_invalidates_functions_but_not_a_running_kernel(acl):
    stream = acl.open_stream()
    gate, binary = acl.allocate(), acl.load_binary(acl.kernel_file)
    function = acl.get_output("aclrtBinaryGetFunction", binary, b"await_gate")
    out = c_void_p(1)
    assert acl.unchecked.aclrtBinaryGetFunction(binary, b"memcpy", byref(out)) == 107000
    assert out.value is None
    acl.launch_kernel(function, stream, gate)
    acl.launch_kernel(function, stream, gate)
    wait_until(lambda: acl.read_words(gate, 2) == [0, 1])
    acl.aclrtBinaryUnLoad(binary)
    assert acl.try_launch(function, stream, gate) == acl.unchecked.aclrtBinaryUnLoad(binary) == 107017
    assert acl.unchecked.aclrtSynchronizeStreamWithTimeout(stream, 1) == 507046
    acl.write_words(gate, 1)
    assert acl.unchecked.aclrtSynchronizeStream(stream) == 507035
    assert "its binary was unloaded" in acl.take_message()


def test_truncated_and_foreign_kernel_files_are_rejected(acl, tmp_path):
    acl.open_stream()
    good, path = acl.kernel_file.read_bytes(), tmp_path / "kernels.o"

    def load(file):
        return acl.unchecked.aclrtBinaryLoadFromFile(bytes(file), None, byref(c_void_p()))

    for length in [*range(0, len(good), 97), len(good) - 1]:
        path.write_bytes(good[:length])
        assert load(path) == 107000
    for content, reason in [
        (b"#!/bin/sh\n" * 20, "not a 64-bit ELF file"),
        (good[:18] + struct.pack("<H", 0x1029) + good[20:], "holds NPU code"),
        (good[:16] + struct.pack("<H", 1) + good[18:], "not a shared library"),
        (good[:4096].ljust(len(good), b"\0"), "exports no kernel"),
    ]:
        path.write_bytes(content)
        assert load(path) == 107000
        assert reason in acl.take_message().splitlines()[0]
    assert load(tmp_path) == load(tmp_path / "missing.o") == 107000

    rng = random.Random(2)
    for _ in range(300):
        damaged = bytearray(good)
        for _ in range(8):
            damaged[rng.randrange(-2048, 1024)] = rng.randrange(256)
        path.write_bytes(damaged)
        assert load(path) in (0, 107000)

    path.write_bytes(good)
    binary = acl.load_binary(path)
    path.write_bytes(good[:5000])
    assert acl.unchecked.aclrtBinaryGetFunction(binary, b"append", byref(c_void_p())) == 107000


@pytest.mark.parametrize(
    ("kind", "value", "code"), [(1, 1, 0), (1, 2, 107000), (2, 0, 107000), (9, 0, 107000)]
)
def test_binary_load_validates_options(acl, kind, value, code):
    option = ctypes.create_string_buffer(struct.pack("<II12x", kind, value))
    options = pack_words(ctypes.addressof(option), 1)
    assert acl.unchecked.aclrtBinaryLoadFromFile(bytes(acl.kernel_file), options, byref(c_void_p())) == code
