"""The mock's C functions, with error codes turned into exceptions."""

import ctypes
import functools

from ... import mock

SYNC_TIMEOUT = 507046
HOST_TO_DEVICE, DEVICE_TO_HOST, DEVICE_TO_DEVICE = 1, 2, 3
HostFunction = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


class AclError(RuntimeError):
    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


@functools.cache
def _load_library() -> ctypes.CDLL:
    library = ctypes.CDLL(str(mock.home() / "lib64" / "libacl_rt.so"))
    library.aclGetRecentErrMsg.restype = ctypes.c_char_p
    return library


def call(function: str, *args: object) -> None:
    """Integers are passed as 64 bits, which the calling conventions also accept for narrower parameters."""
    library = _load_library()
    widened = [ctypes.c_uint64(value) if isinstance(value, int) else value for value in args]
    if code := getattr(library, function)(*widened):
        details = (library.aclGetRecentErrMsg() or b"").decode(errors="replace").strip()
        raise AclError(f"NPU function error: {function}, error code is {code}. {details}", code)


def get_output(function: str, *args: object, position: int = 0) -> int:
    """Calls a function whose parameter at `position` receives an unsigned integer or a handle."""
    output = ctypes.c_uint64()
    call(function, *args[:position], ctypes.byref(output), *args[position:])
    return output.value


def get_current_context() -> int:
    """Returns 0 if this thread has no context."""
    context = ctypes.c_uint64()
    _load_library().aclrtGetCurrentContext(ctypes.byref(context))
    return context.value
