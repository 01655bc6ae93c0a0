"""`Acl` with shortcuts for the kernels of kernels.cpp, whose arguments and data are 64-bit words."""

import ctypes
import os
import struct
from ctypes import byref, c_int32, c_uint32, c_void_p
from pathlib import Path

import numpy as np

from tests.support.acl import Acl


def pack_words(*words):
    return struct.pack(f"<{len(words)}Q", *words)


def list_heap_files():
    """Returns this process's descriptors of device memory: its own and its peers'."""
    return [fd for fd in Path("/proc/self/fd").iterdir() if "memfd:pyhccl_aiv-" in os.path.realpath(fd)]


def count_committed_bytes():
    return sum(fd.stat().st_blocks * 512 for fd in list_heap_files())


class Runtime(Acl):
    def __init__(self, kernel_file, home=None):
        super().__init__(home)
        self.kernel_file = kernel_file
        self._binaries = {}

    def open_stream(self, device=0, *, fast_launch=False):
        """Sets the device and returns a new stream."""
        self.aclrtSetDevice(device)
        return self.create_stream(fast_launch=fast_launch)

    def write_words(self, address, *words):
        self.write_array(address, np.array(words, np.uint64))

    def read_words(self, address, count=1):
        return self.read_array(address, count, np.uint64).tolist()

    def get_location(self, address):
        """Returns the device, the memory location type and the page size."""
        attributes = (c_uint32 * 7)()
        self.aclrtPointerGetAttributes(address, attributes)
        return tuple(attributes[:3])

    def load_binary(self, path):
        return self.get_output("aclrtBinaryLoadFromFile", bytes(path), None)

    def get_function(self, name):
        if os.getpid() not in self._binaries:
            self._binaries[os.getpid()] = self.load_binary(self.kernel_file)
        return self.get_output("aclrtBinaryGetFunction", self._binaries[os.getpid()], name.encode())

    def try_launch(self, kernel, stream, *words, blocks=1, attributes=()):
        """Returns the launch's error code. `attributes` are pairs of id and value."""
        function = self.get_function(kernel) if isinstance(kernel, str) else kernel
        array = ctypes.create_string_buffer(b"".join(struct.pack("<IQ8x", *pair) for pair in attributes))
        config = pack_words(ctypes.addressof(array), len(attributes)) if attributes else None
        args = pack_words(*words)
        return self.unchecked.aclrtLaunchKernelWithHostArgs(
            function, blocks, stream, config, args, len(args), None, 0
        )

    def launch_kernel(self, *args, **options):
        assert self.try_launch(*args, **options) == 0, self.take_message()

    def run_kernel(self, kernel, stream, *words, **options):
        """Launches a kernel, and returns the error code of synchronizing its stream."""
        self.launch_kernel(kernel, stream, *words, **options)
        return self.unchecked.aclrtSynchronizeStream(stream)

    def get_capture_info(self, stream):
        """Returns the capture status and the graph's handle."""
        status, graph = c_uint32(9), c_void_p(9)
        self.aclmdlRICaptureGetInfo(stream, byref(status), byref(graph))
        return status.value, graph.value

    def export_memory(self, address, size=4096, *, to=()):
        key = ctypes.create_string_buffer(65)
        self.aclrtIpcMemGetExportKey(address, size, key, 65, 0)
        if to:
            self.aclrtIpcMemSetImportPid(key, (c_int32 * len(to))(*to), len(to))
        return key.value

    def import_memory(self, key, flags=0):
        return self.get_output("aclrtIpcMemImportByKey", after=(key, flags))

    def try_import(self, key, flags=0):
        return self.unchecked.aclrtIpcMemImportByKey(byref(c_void_p()), key, flags)
