"""A program that prints an ACL runtime's view of the devices as JSON. Its argument is the library's path.

`doctor` runs it in a process of its own, because a broken driver can crash or hang the caller.
"""

import ctypes
import json
import sys

_VECTOR_CORE_COUNT_ATTRIBUTE = 201


def probe_devices(library_path: str) -> dict[str, object]:
    acl = ctypes.CDLL(library_path)
    acl.aclrtGetSocName.restype = acl.aclGetRecentErrMsg.restype = ctypes.c_char_p
    device_count, core_count = ctypes.c_uint32(), ctypes.c_int64()
    for function, *args in (
        ("aclInit", None),
        ("aclrtGetDeviceCount", ctypes.byref(device_count)),
        ("aclrtSetDevice", 0),
        ("aclrtGetDeviceInfo", 0, _VECTOR_CORE_COUNT_ATTRIBUTE, ctypes.byref(core_count)),
    ):
        if code := getattr(acl, function)(*args):
            message = (acl.aclGetRecentErrMsg() or b"").decode(errors="replace").strip()
            return {"error": f"{function} returned {code}: {message}"}
    soc_name = (acl.aclrtGetSocName() or b"").decode(errors="replace")
    return {"count": device_count.value, "soc": soc_name, "vector_cores": core_count.value}


if __name__ == "__main__":
    print(json.dumps(probe_devices(sys.argv[1])))
