"""The ACL C API through ctypes, for tests that use the mock runtime without a communicator."""

import ctypes
import re
from ctypes import byref, c_int32, c_uint32, c_uint64, c_void_p

import numpy as np

from pyhccl_aiv import mock

HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2
_SCALAR_TYPES = {"int32_t": c_int32, "uint32_t": c_uint32, "uint64_t": c_uint64, "size_t": c_uint64}
_ENUM_NAME = re.compile(r"acl\w+(Attr|Type|Kind|Policy|Mode)")


def read_declarations():
    """Returns `{name: (result type, parameter types)}` for the functions of the installed header."""
    header = (mock.home() / "include" / "acl" / "functions.h").read_text().replace("\\\n", "")
    return {
        name: (result, [each.split()[-2] for each in parameters.split(",") if each != "void"])
        for result, name, parameters in re.findall(r"X\(([\w *]+), (\w+), \((.*?)\)\)", header)
    }


def load_library(home):
    """Returns the runtime under `home`, with the prototype of each function that it has."""
    library = ctypes.CDLL(str(home / "lib64" / "libacl_rt.so"))
    for name, (result, parameters) in read_declarations().items():
        if function := getattr(library, name, None):
            function.restype = c_int32 if result == "aclError" else ctypes.c_char_p
            function.argtypes = [
                _SCALAR_TYPES.get(each, c_uint32 if _ENUM_NAME.fullmatch(each) else c_void_p)
                for each in parameters
            ]
    return library


class Acl:
    """`acl.aclrtX(...)` asserts success; `acl.unchecked.aclrtX(...)` returns the error code.

    Handles and addresses are integers. `close` releases what `create_stream` and `allocate` returned.
    """

    def __init__(self, home=None):
        self.unchecked = load_library(home or mock.home())
        self._streams, self._allocations = [], []

    def __getattr__(self, name):
        if not name.startswith(("acl", "rt")):
            raise AttributeError(name)
        function = getattr(self.unchecked, name)

        def call_checked(*args):
            result = function(*args)
            assert result == 0, f"{result}: {self.take_message()}"

        return call_checked

    def take_message(self):
        """Returns and clears this thread's error messages."""
        return (self.unchecked.aclGetRecentErrMsg() or b"").decode()

    def get_output(self, name, *before, after=(), ctype=c_void_p):
        """Calls a function whose output parameter is between `before` and `after`, and returns that."""
        output = ctype()
        getattr(self, name)(*before, byref(output), *after)
        return output.value

    def create_stream(self, *, fast_launch=False):
        self._streams.append(self.get_output("aclrtCreateStreamWithConfig", after=(0, fast_launch)))
        return self._streams[-1]

    def create_event(self, flags=1):
        return self.get_output("aclrtCreateEventExWithFlag", after=(flags,))

    def allocate(self, byte_count=4096, policy=0):
        """Returns the address of device memory, which on the mock reads as zero."""
        self._allocations.append(self.get_output("aclrtMalloc", after=(byte_count, policy)))
        return self._allocations[-1]

    def write_array(self, address, array):
        array = np.ascontiguousarray(array)
        self.aclrtMemcpy(address, array.nbytes, array.ctypes.data, array.nbytes, HOST_TO_DEVICE)

    def upload_array(self, array):
        """Returns the address of a device copy of `array`."""
        address = self.allocate(array.nbytes)
        self.write_array(address, array)
        return address

    def read_array(self, address, count, dtype):
        array = np.empty(count, dtype)
        self.aclrtMemcpy(array.ctypes.data, array.nbytes, address, array.nbytes, DEVICE_TO_HOST)
        return array

    def close(self):
        """Aborts and destroys the streams and frees the memory. The test may already have done either."""
        while self._streams:
            self.unchecked.aclrtStreamAbort(self._streams[-1])
            self.unchecked.aclrtDestroyStream(self._streams.pop())
        while self._allocations:
            self.unchecked.aclrtFree(self._allocations.pop())
        self.take_message()
