import ctypes
import itertools
import mmap
import os
import random
import resource
import signal
from ctypes import byref, c_int64, c_uint64, c_void_p

from pyhccl_aiv import mock
from tests.native.mock_acl.runtime import count_committed_bytes, list_heap_files, pack_words
from tests.support.processes import Process
from tests.support.waiting import wait_until

MiB = 1 << 20


def get_address(buffer):
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def test_invalid_allocations_return_cann_codes(acl):
    out = byref(c_void_p())
    assert acl.unchecked.aclrtMalloc(out, 8, 0) == 107002
    acl.open_stream()
    assert [acl.unchecked.aclrtMalloc(out, size, 0) for size in (0, 2**64 - 1, 2**60)] == [
        100000,
        100000,
        207001,
    ]
    assert "device memory is limited to" in acl.take_message()
    assert [acl.unchecked.aclrtMallocHost(out, size) for size in (0, 2**60)] == [100000, 207001]
    device, host = acl.allocate(), acl.get_output("aclrtMallocHost", after=(8,))
    assert [acl.unchecked.aclrtFree(p) for p in (None, host, device + 64, device, device)] == [
        100000,
        507899,
        507899,
        0,
        507899,
    ]
    assert [acl.unchecked.aclrtFreeHost(host), acl.unchecked.aclrtFreeHost(host)] == [0, 507899]


def test_pointer_attributes_give_device_location_and_page_size(acl):
    acl.open_stream(2)
    large = acl.allocate(MiB + 1)
    assert large % (2 * MiB) == 0
    assert acl.get_location(large + MiB) == (2, 1, 2 * MiB)
    assert (
        acl.get_location(acl.allocate(MiB))
        == acl.get_location(acl.allocate(4 * MiB, policy=2))
        == (2, 1, 4096)
    )
    assert acl.get_location(acl.get_output("aclrtMallocHost", after=(8,)))[1] == 0
    assert acl.get_location(get_address(bytearray(8)))[1] == 2


def test_pages_are_committed_only_while_used(acl):
    acl.open_stream()
    block = acl.allocate(280 * MiB)
    acl.aclrtMemset(block, 280 * MiB, 0, 280 * MiB)
    assert count_committed_bytes() == 0
    acl.aclrtMemset(block, 8 * MiB, 0x101, 8 * MiB)
    assert count_committed_bytes() == 8 * MiB
    acl.aclrtMemset(block + 3, MiB, 0, MiB)
    assert ctypes.string_at(block, MiB + 5) == b"\1" * 3 + bytes(MiB) + b"\1" * 2
    acl.aclrtFree(block)
    assert count_committed_bytes() == 0
    (file,) = list_heap_files()
    assert file.stat().st_mode & 0o777 == 0o600
    assert not os.get_inheritable(int(file.name))


def test_many_allocations_never_overlap_and_are_fully_reclaimed(acl):
    resource.setrlimit(resource.RLIMIT_FSIZE, (512 * MiB, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
    acl.open_stream()
    rng = random.Random(1)
    live = []
    for _ in range(40000 * 4096 // mmap.PAGESIZE):
        size = rng.choice([1, 4096, 5000, 9000]) if rng.random() < 0.999 else MiB + 1
        live.append((acl.allocate(size), size))
        if rng.random() < 0.3:
            acl.aclrtFree(live.pop(rng.randrange(len(live)))[0])
    live.sort()
    assert all(a + size <= b for (a, size), (b, _) in itertools.pairwise(live))
    assert len(list_heap_files()) == 1
    rng.shuffle(live)
    for address, _ in live:
        acl.aclrtFree(address)
    acl.allocate(512 * MiB, policy=2)
    assert acl.unchecked.aclrtMalloc(byref(c_void_p()), 1, 0) == 207001
    assert "limited to 512 MiB" in acl.take_message()


def test_memcpy_validates_source_and_destination(acl):
    acl.open_stream()
    block, freed, host = acl.allocate(64), acl.allocate(64), ctypes.create_string_buffer(128)
    acl.aclrtFree(freed)
    copy = acl.unchecked.aclrtMemcpy
    assert copy(None, 0, None, 0, 99) == 0
    assert copy(None, 8, host, 8, 1) == copy(block, 8, host, 8, 6) == 100000
    assert copy(block, 7, host, 8, 1) == 107000
    assert copy(block, 128, host, 65, 1) == copy(freed, 8, host, 8, 1) == 107000
    assert copy(block, 8, 0xDEAD000, 8, 1) == copy(host, 2**62, host, 2**62, 0) == 107000
    assert acl.unchecked.aclrtMemset(block, 8, 0, 9) == acl.unchecked.aclrtMemset(block, 99, 0, 99) == 107000
    acl.write_words(block, 1, 2)
    assert acl.read_words(block, 2) == [1, 2]


def test_async_memcpy_preserves_stream_order(acl):
    stream = acl.open_stream()
    gate, log, pinned = acl.allocate(), acl.allocate(), acl.get_output("aclrtMallocHost", after=(16,))
    ctypes.memset(pinned, 0, 16)
    acl.launch_kernel("await_gate", stream, gate)
    acl.launch_kernel("append", stream, log, 7)
    acl.aclrtMemcpyAsync(pinned, 16, log, 16, 2, stream)
    assert ctypes.string_at(pinned, 16) == bytes(16)
    acl.write_words(gate, 1)
    unpinned = ctypes.create_string_buffer(16)
    acl.aclrtMemcpyAsync(unpinned, 16, log, 16, 2, stream)
    assert unpinned.raw == ctypes.string_at(pinned, 16) == pack_words(1, 7)
    assert acl.unchecked.aclrtMemcpyAsync(unpinned, 16, pinned, 16, 0, stream) == 207000


def test_async_memcpy_of_freed_memory_fails(acl):
    stream = acl.open_stream()
    gate, block = acl.allocate(), acl.allocate()
    acl.launch_kernel("await_gate", stream, gate)
    acl.aclrtMemcpyAsync(block, 8, gate, 8, 3, stream)
    acl.aclrtFree(block)
    acl.write_words(gate, 1)
    assert acl.unchecked.aclrtSynchronizeStream(stream) == 507013


def test_kernel_accesses_host_memory_and_faults_on_invalid_addresses(acl):
    stream = acl.open_stream()
    out, block, host = acl.allocate(), acl.allocate(64), bytearray(pack_words(5))
    assert acl.run_kernel("copy_user", stream, block, get_address(host), 8, out) == 0
    assert acl.read_words(block) + acl.read_words(out) == [5, 2**64 - 1]
    for source, size in [(0xDEAD000, 8), (2**63, 8), (get_address(host), 2**50), (block + 60, 8)]:
        assert acl.run_kernel("copy_user", stream, out, source, size, out) == 507035
    acl.aclrtFree(block)
    for each in (stream, acl.open_stream(fast_launch=True)):
        assert acl.run_kernel("copy_user", each, out, block, 8, out) == 507035
        assert acl.run_kernel("append", each, get_address(host), 1) == 507035


def test_kernel_finds_more_regions_than_the_cache_holds(acl):
    stream = acl.open_stream()
    logs = [acl.allocate() for _ in range(600)]
    for value, log in enumerate(logs * 2):
        acl.launch_kernel("append", stream, log, value)
    acl.aclrtSynchronizeStream(stream)
    assert [acl.read_words(log, 3) for log in logs] == [[2, n, n + 600] for n in range(600)]


def test_strict_mode_separates_host_and_device(acl):
    os.environ["PYHCCL_AIV_MOCK_STRICT"] = "1"
    assert mock.is_strict()
    stream = acl.open_stream(fast_launch=True)
    a, b, pinned = acl.allocate(), acl.allocate(), acl.get_output("aclrtMallocHost", after=(8,))
    acl.write_words(a, 9)
    assert acl.run_kernel("copy_user", stream, b, a, 8, 0) == 0
    assert acl.read_words(b) == [9]
    assert acl.run_kernel("copy_user", stream, b, pinned, 8, 0) == 507035
    reader, writer = os.pipe()
    write = ctypes.CDLL(None).write
    assert [write(writer, c_void_p(address), 8) for address in (pinned, a)] == [8, -1]
    os.close(reader)


def test_forked_child_gets_a_new_runtime_and_parent_is_unaffected(acl):
    stream = acl.open_stream()
    gate, log, append = acl.allocate(), acl.allocate(), acl.get_function("append")
    acl.launch_kernel("await_gate", stream, gate)
    acl.unchecked.aclrtFree(None)

    def check_new_runtime(_):
        assert acl.take_message() == ""
        assert not list_heap_files()
        assert not any(mock.resources())
        own = acl.open_stream()
        assert acl.unchecked.aclrtSynchronizeStream(stream) == acl.try_launch(append, own, log, 1) == 107017
        assert acl.unchecked.aclrtFree(log) == 507899
        fresh = acl.allocate()
        acl.launch_kernel("append", own, fresh, 3)
        wait_until(lambda: acl.read_words(fresh, 2) == [1, 3])

    def write_inherited_address(_):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        ctypes.memset(log, 1, 8)

    Process(check_new_runtime).get_result()
    assert Process(write_inherited_address).wait_for_exit() == -signal.SIGSEGV
    acl.write_words(gate, 1)
    assert acl.run_kernel("append", stream, log, 4) == 0
    assert acl.read_words(log, 2) == [1, 4]


def test_exported_memory_counts_only_its_committed_pages(acl):
    acl.open_stream()
    capacity = acl.get_output("aclrtGetDeviceInfo", 0, 301, ctype=c_int64) // (2 * MiB) * (2 * MiB)
    blocks = []
    for _ in range(12):
        blocks.append(acl.allocate(capacity // 4))
        acl.export_memory(blocks[-1])
        acl.write_words(blocks[-1], len(blocks))
    assert [acl.read_words(block) for block in blocks] == [[number] for number in range(1, 13)]

    acl.aclrtMemset(blocks[0], 16 * MiB, 1, 16 * MiB)
    assert acl.unchecked.aclrtMalloc(byref(c_void_p()), capacity - 8 * MiB, 2) == 207001
    assert "16 MiB are in use" in acl.take_message()
    acl.aclrtMemset(acl.allocate(capacity - 20 * MiB, policy=2), 8 * MiB, 1, 8 * MiB)
    acl.allocate(2 * MiB)


def test_inherited_allocation_is_private_until_sharing_is_restored(acl):
    stream = acl.open_stream()
    block, out = acl.allocate(8192), acl.allocate()
    not_shared = 2**64 - 1

    def get_heap_offset():
        assert acl.run_kernel("copy_user", stream, out + 8, block, 8, out) == 0
        return acl.read_words(out)[0]

    def restore_sharing():
        return acl.unchecked.aclmockRestoreSharing(c_void_p(block), c_uint64(8192))

    offset = get_heap_offset()
    acl.write_words(block, 1)
    acl.write_words(block + 4096, 2)
    acl.aclmockPrepareFork(pack_words(block), c_uint64(1))
    with Process(lambda connection: connection.recv() and ctypes.string_at(block, 8)) as child:
        acl.aclrtMemset(block, 4096, 0, 4096)
        acl.write_words(block + 8, 3)
        assert (restore_sharing(), get_heap_offset()) == (0, not_shared)
        assert acl.unchecked.aclrtIpcMemGetExportKey(block, 8, bytes(65), 65, 0) == 507899
        child.connection.send(True)
        assert child.get_result() == pack_words(1)
    assert (restore_sharing(), get_heap_offset()) == (1, offset)
    assert acl.read_words(block, 2) + acl.read_words(block + 4096) == [0, 3, 2]


def test_allocation_of_a_running_kernel_stays_shared_and_the_child_gets_a_copy(acl):
    stream = acl.open_stream()
    gate, block = acl.allocate(), acl.allocate(64 * MiB)
    acl.write_words(block + 32 * MiB, 1)
    acl.launch_kernel("share_and_await_gate", stream, gate, block)
    wait_until(lambda: acl.read_words(gate, 2) == [0, 1])
    acl.aclmockPrepareFork(pack_words(block), c_uint64(1))
    with Process(lambda connection: connection.recv() and ctypes.string_at(block + 32 * MiB, 16)) as child:
        assert acl.unchecked.aclmockRestoreSharing(c_void_p(block), c_uint64(0)) == 1
        assert count_committed_bytes() < 8 * MiB
        acl.write_words(block + 32 * MiB, 2, 3)
        child.connection.send(True)
        assert child.get_result() == pack_words(1, 0)
