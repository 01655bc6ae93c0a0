import ctypes
import os
import resource
import struct
from ctypes import c_int32, c_int64, c_uint64
from pathlib import Path

import psutil
import pytest

from pyhccl_aiv import mock
from tests.native.mock_acl.runtime import count_committed_bytes, list_heap_files, pack_words
from tests.support.processes import Process

MiB = 1 << 20


def start_exporter(acl, **machine):
    """Starts a process on device 1 that exports a block holding 11 and 12, and evaluates each request."""
    importer = os.getpid()

    def handle_requests(pipe):
        mock.imitate(**machine)
        stream = acl.open_stream(1)
        block = acl.allocate(4 * MiB)
        acl.write_words(block, 11, 12)
        key = acl.export_memory(block, 4 * MiB, to=[importer])
        names = {"acl": acl, "stream": stream, "block": block, "key": key, **globals()}
        while request := pipe.recv():
            pipe.send(eval(request, names))

    return Process(handle_requests)


def count_heap_mappings():
    return Path("/proc/self/maps").read_text().count("memfd:pyhccl_aiv-")


def test_invalid_exports_return_cann_codes(acl):
    acl.open_stream()
    block, key = acl.allocate(4 * MiB), ctypes.create_string_buffer(65)
    export, allow = acl.unchecked.aclrtIpcMemGetExportKey, acl.unchecked.aclrtIpcMemSetImportPid
    assert (
        export(block, 0, key, 65, 0) == export(block, 8, key, 64, 0) == export(block, 8, key, 65, 2) == 107000
    )
    for address, size in [
        (block + 4096, 8),
        (block, 4 * MiB + 1),
        (acl.get_output("aclrtMallocHost", after=(8,)), 8),
    ]:
        assert export(address, size, key, 65, 0) == 507899

    first, second = acl.export_memory(block), acl.export_memory(block + 2 * MiB)
    assert len(first) == 64 and first != second
    pids = (c_int32 * 32)(0, os.getpid(), 1)
    assert [allow(first, pids, count) for count in (0, 32, 2, 3)] == [107000, 107000, 507899, 0]
    assert allow(b"0" * 64, pids, 3) == acl.try_import(first) == 507899
    assert acl.try_import(b"") == acl.try_import(first + b"0") == acl.try_import(first, 2) == 107000
    acl.aclrtIpcMemGetExportKey(block, 8, key, 65, 1)
    assert allow(key, pids, 3) == 207006

    assert [acl.unchecked.aclrtIpcMemClose(first) for _ in range(2)] == [0, 507899]
    acl.aclrtFree(block)
    assert acl.unchecked.aclrtIpcMemClose(second) == 507899
    assert count_committed_bytes() == 0


def test_import_shares_memory_and_close_releases_it(acl):
    peer = start_exporter(acl)
    stream = acl.open_stream()
    out = acl.allocate()
    keys = [peer.request("key"), peer.request(f"acl.export_memory(acl.allocate(), to=[{os.getpid()}])")]
    block, _, again = map(acl.import_memory, [*keys, keys[0]])
    assert again == block
    assert len(list_heap_files()) == 2
    assert acl.get_location(block)[:2] == (0, 1)
    acl.write_words(block, 0)
    assert acl.run_kernel("append", stream, block, 5) == 0
    assert acl.run_kernel("copy_from_peer", stream, out, block, 0) == 0
    assert peer.request("acl.read_words(block, 2)") == [1, 5]
    assert acl.unchecked.aclrtIpcMemGetExportKey(block, 8, ctypes.create_string_buffer(65), 65, 0) == 507899

    assert [acl.unchecked.aclrtIpcMemClose(key) for key in keys * 2] == [0, 0, 0, 507899]
    assert len(list_heap_files()) == count_heap_mappings() == 1
    assert acl.run_kernel("append", stream, block, 5) == 507035
    peer.close()


def test_import_needs_an_allowed_process_and_a_valid_key(acl):
    peer = start_exporter(acl)
    acl.open_stream()
    assert acl.try_import(peer.request("acl.export_memory(block)")) == 507899
    assert "allow-list" in acl.take_message()
    key = peer.request("key")
    for index in range(16, 64):
        assert (
            acl.try_import(key[:index] + (b"1" if key[index] == ord("0") else b"0") + key[index + 1 :])
            == 507899
        )
    peer.request("acl.aclrtIpcMemClose(key)")
    assert acl.try_import(key) == 507899
    assert not list_heap_files()
    peer.close()


def test_import_stays_readable_after_its_owner_exits(acl):
    peer = start_exporter(acl)
    stream = acl.open_stream()
    out, key, unused = (
        acl.allocate(),
        peer.request("key"),
        peer.request(f"acl.export_memory(block, to=[{os.getpid()}])"),
    )
    block = acl.import_memory(key)
    peer.close()
    assert ctypes.string_at(block, 16) == pack_words(11, 12)
    assert ctypes.string_at(block + 3 * MiB, 8) == bytes(8)
    assert acl.run_kernel("copy_from_peer", stream, out, block, 0) == 0
    assert acl.run_kernel("read_peer", stream, out, block, ctypes.addressof(c_uint64(1))) == 507035
    assert acl.try_import(unused) == 507899
    acl.aclrtIpcMemClose(key)


def test_freed_memory_is_not_reused_while_imported(acl):
    peer = start_exporter(acl)
    acl.open_stream()
    key = peer.request("key")
    block = acl.import_memory(key)
    peer.request("acl.aclrtIpcMemClose(key), acl.aclrtFree(block)")
    assert peer.request("acl.allocate(4 * MiB) != block")
    assert acl.read_words(block, 2) == [11, 12]
    acl.aclrtIpcMemClose(key)
    assert peer.request("acl.allocate(4 * MiB, policy=2) and count_committed_bytes()") == 0
    peer.close()


def test_import_closed_during_a_kernel_stays_mapped_until_it_ends(acl):
    peer = start_exporter(acl)
    stream = acl.open_stream()
    key = peer.request("key")
    gate = acl.import_memory(key) + 64
    acl.launch_kernel("await_gate", stream, gate)
    assert acl.unchecked.aclrtSynchronizeStreamWithTimeout(stream, 1) == 507046
    acl.aclrtIpcMemClose(key)
    peer.request("acl.write_words(block + 64, 1)")
    acl.aclrtSynchronizeStream(stream)
    assert not list_heap_files()
    peer.close()


def test_kernel_maps_any_device_memory_of_a_peer(acl):
    peer = start_exporter(acl)
    stream = acl.open_stream()
    out, block = acl.allocate(), acl.import_memory(peer.request("key"))
    far = peer.request("acl.allocate(600 * MiB) + 599 * MiB")
    for address, value in [(peer.request("block") + 8, 21), (far, 22)]:
        peer.request(f"acl.write_words({address}, {value})")
        peer.request(f"acl.run_kernel('copy_user', stream, block, {address}, 8, block)")
        assert (
            acl.run_kernel("copy_from_peer", stream, out, block, peer.request("acl.read_words(block)[0]"))
            == 0
        )
        assert acl.read_words(out) == [value]
    for offset in (2**60, 2**64 - 4):
        assert acl.run_kernel("copy_from_peer", stream, out, block, offset) == 507035
    peer.close()


def test_kernel_reads_peer_host_memory_if_the_system_allows(acl):
    word = c_uint64(31)
    peer = start_exporter(acl)
    word.value = 0
    stream = acl.open_stream()
    out, block = acl.allocate(), acl.import_memory(peer.request("key"))
    with mock.forbid_peer_reads():
        assert acl.run_kernel("read_peer", stream, out, block, ctypes.addressof(word)) == 507035
    assert acl.run_kernel("read_peer", stream, out, block, 0xDEAD000) == 507035
    assert acl.read_words(out) == [0]

    scratch = c_uint64()
    vectors = [pack_words(ctypes.addressof(each), 8) for each in (scratch, word)]
    one, none = c_uint64(1), c_uint64(0)
    allowed = ctypes.CDLL(None).process_vm_readv(peer.pid, vectors[0], one, vectors[1], one, none) == 8
    assert acl.run_kernel("read_peer", stream, out, block, ctypes.addressof(word)) == (
        0 if allowed else 507035
    )
    assert acl.read_words(out) == [scratch.value]
    peer.close()


@pytest.mark.parametrize("by_flag", [False, True])
def test_different_masters_need_peer_access(acl, by_flag):
    peer = start_exporter(acl, master_ids=[0, 1])
    mock.imitate(master_ids=[0, 1])
    acl.open_stream()
    key = peer.request("key")
    assert acl.try_import(key) == 507899
    assert "aclrtDeviceEnablePeerAccess" in acl.take_message()
    if not by_flag:
        acl.aclrtDeviceEnablePeerAccess(1, 0)
    assert acl.read_words(acl.import_memory(key, by_flag)) == [11]
    peer.close()


def allow_across_servers(acl, key, device_id, pid):
    pids = c_int32(pid)
    entry = struct.pack("<I4xQQ", device_id, ctypes.addressof(pids), 1)
    return acl.unchecked.aclrtIpcMemImportPidInterServer(key, entry, 1)


def test_another_server_needs_the_inter_server_call(acl):
    peer = start_exporter(acl, device="910_93", server=1)
    acl.open_stream(2)
    key, device_id = peer.request("key"), acl.get_output("aclrtGetDeviceInfo", 2, 403, ctype=c_int64)
    assert allow_across_servers(acl, key, device_id, 1) == 207000
    assert acl.unchecked.aclrtIpcMemImportPidInterServer(key, None, 1) == 107000
    for listed in (device_id + 1, device_id):
        assert acl.try_import(key) == 507899
        assert peer.request(f"allow_across_servers(acl, key, {listed}, {os.getpid()})") == 0
    assert acl.read_words(acl.import_memory(key)) == [11]
    peer.close()


def test_strict_import_rejects_host_copies(acl):
    os.environ["PYHCCL_AIV_MOCK_STRICT"] = "1"
    peer = start_exporter(acl)
    stream = acl.open_stream()
    out, block = acl.allocate(), acl.import_memory(peer.request("key"))
    assert acl.unchecked.aclrtMemcpy(ctypes.create_string_buffer(8), 8, block, 8, 2) == 107000
    assert acl.run_kernel("copy_user", stream, out, block, 8, 0) == 0
    acl.aclrtMemcpy(out + 8, 8, block + 8, 8, 3)
    assert acl.read_words(out, 2) == [11, 12]
    peer.close()


@pytest.mark.unsanitized
def test_import_beyond_the_address_space_limit_is_mapped_in_parts(acl):
    peer = start_exporter(acl)
    size = 1024 * MiB
    remote = peer.request(f"acl.allocate({size})")
    key = peer.request(f"acl.export_memory({remote}, {size}, to=[{os.getpid()}])")
    stream, out = acl.open_stream(), acl.allocate()
    acl.get_function("append")
    used_bytes = psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 256 * MiB, resource.RLIM_INFINITY))

    log = acl.import_memory(key) + size - 16
    assert acl.run_kernel("append", stream, log, 0) == 0
    acl.aclrtMemcpy(log + 8, 8, pack_words(5), 8, 1)
    assert acl.read_words(log, 2) == peer.request(f"acl.read_words({remote + size - 16}, 2)") == [1, 5]
    peer.request(f"acl.run_kernel('copy_user', stream, block, {remote + size - 8}, 8, block)")
    assert acl.run_kernel("copy_from_peer", stream, out, log, peer.request("acl.read_words(block)[0]")) == 0
    assert acl.read_words(out) == [5]
    acl.aclrtIpcMemClose(key)
    assert count_heap_mappings() == 1
    peer.close()
