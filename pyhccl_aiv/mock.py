"""Controls the mock ACL runtime of this process: the hardware it emulates, call recording, fault injection.

Each control applies to all threads of the calling process, so call it in the rank that it is meant for.
"""

import ctypes
import functools
import json
import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

from . import _native
from ._core.devices import parse_device
from ._core.validation import (
    MAX_INT32,
    MAX_INT64,
    MAX_UINT32,
    MAX_UINT64,
    validate_integer,
    validate_integers,
)
from ._native import launcher as _launcher

__all__ = [
    "RELEASES",
    "Call",
    "Failure",
    "Launch",
    "Recording",
    "Resources",
    "block_stream",
    "fail",
    "forbid_peer_reads",
    "home",
    "imitate",
    "is_strict",
    "override_link",
    "record",
    "resources",
]

RELEASES: tuple[str, ...] = tuple(_launcher.RELEASES)
"""The CANN releases for which `home` has an install, oldest first."""

_LINK_TYPES = ("HCCS", "PIX", "PIB", "PHB", "SYS", "SIO", "HCCS_SW")  # Indexed by the driver's value.
_LAUNCH_ATTRIBUTES = {
    1: "schedule_mode",
    2: "dynamic_buffer_size",
    3: "engine_type",
    4: "block_offset",
    5: "block_prefetch",
    6: "data_dump",
    7: "timeout_s",
    8: "timeout_us",
    9: "profiling",
}


class Call(NamedTuple):
    """A recorded ACL call.

    Attributes:
        name: The function's name.
        result: The ACL error code; 0 is success.
        args: The arguments by ACL's parameter names. An output holds the value written, or None on failure.
    """

    name: str
    result: int
    args: dict[str, Any]


class Launch(NamedTuple):
    """A recorded kernel launch that the mock accepted.

    Attributes:
        kernel: The kernel's name.
        num_blocks: The block count.
        attributes: The launch attributes by name, such as `timeout_us`.
        args: The argument bytes.
        stream: The `aclrtStream` handle; 0 for the default stream.
        captured: Whether the launch was captured into a graph rather than queued.
    """

    kernel: str
    num_blocks: int
    attributes: dict[str, int]
    args: bytes
    stream: int
    captured: bool


class Resources(NamedTuple):
    """The numbers of live runtime objects in this process.

    Attributes:
        allocations: Device allocations.
        host_allocations: Pinned host allocations.
        exports: Open IPC exports.
        imports: Open IPC imports.
        streams: Streams, other than default streams.
        binaries: Loaded kernel files.
        graphs: Graphs, including those being captured.
        events: Events.
    """

    allocations: int
    host_allocations: int
    exports: int
    imports: int
    streams: int
    binaries: int
    graphs: int
    events: int = 0


class Recording:
    """The calls and launches that `record` has collected, in the order in which they returned."""

    def __init__(self, handle: int) -> None:
        self._handle = handle
        self._lock = threading.Lock()
        self._calls: list[Call] = []
        self._launches: list[Launch] = []

    @property
    def calls(self) -> list[Call]:
        """Every ACL call so far, including failed ones."""
        self._refresh()
        return list(self._calls)

    @property
    def names(self) -> list[str]:
        """The function name of each entry of `calls`."""
        return [call.name for call in self.calls]

    @property
    def launches(self) -> list[Launch]:
        """Every accepted kernel launch so far. A graph replay adds none."""
        self._refresh()
        return list(self._launches)

    def _refresh(self) -> None:
        with self._lock:
            for line in _load_library().aclmockReadRecording(self._handle).splitlines():
                entry = json.loads(line)
                if "call" in entry:
                    self._calls.append(_parse_call(entry))
                else:
                    self._launches.append(_parse_launch(entry))


class Failure:
    """A failure that `fail` injects."""

    def __init__(self, handle: int) -> None:
        self._handle = handle
        self._count = 0

    @property
    def count(self) -> int:
        """The number of calls that have failed because of this injection."""
        self._refresh()
        return self._count

    def _refresh(self) -> None:
        self._count = max(self._count, _load_library().aclmockFailedCount(self._handle))


def home(release: str = _launcher.DEFAULT_RELEASE) -> Path:
    """Returns the root of a mock install, laid out like CANN's: a value for `ASCEND_HOME_PATH`.

    All installs share one runtime, so the controls of this module apply to each.

    Args:
        release: One of `RELEASES`. The install has that release's kernel files and ACL functions.
            `"9.1-early-102"` is `"9.1-early"` without the 24 kernels for 8-byte types.

    Returns:
        The directory that contains `lib64`.

    Raises:
        ValueError: If `release` is unknown.
    """
    if release not in RELEASES:
        raise ValueError(f"release must be one of {', '.join(map(repr, RELEASES))}, not {release!r}")
    package = Path(_native.__file__).parent
    return (
        package / "mock_home" if release == _launcher.DEFAULT_RELEASE else package / "mock_releases" / release
    )


def is_strict() -> bool:
    """Returns whether `PYHCCL_AIV_MOCK_STRICT` was set when this process first used the mock."""
    return not _load_library().aclmockKernelsAddressHostMemory()


def imitate(
    device: str = "910B",
    *,
    server: int = 0,
    vector_cores: int = 48,
    timeout_interval_us: int | None = None,
    master_ids: Sequence[int] = (),
    all_visible: bool = False,
) -> None:
    """Sets the hardware that later ACL calls of this process see. Omitted settings return to their defaults.

    Args:
        device: `"910B"` (8 devices) or `"910_93"` (16 devices, which can share memory between servers), or an
            alias such as `"A2"` or `"Ascend910B3"`. A SoC name selects only the type, not `vector_cores`.
        server: Index of this process's server in a superpod, from 0 to 1023.
        vector_cores: Vector cores of each device. An existing stream keeps its count.
        timeout_interval_us: Step to which kernel timeouts are rounded up, in microseconds. The default is
            about 4.3 s.
        master_ids: Master id of each physical device, 0 by default. Devices with different ids must enable
            peer access before they share memory.
        all_visible: Whether to ignore `ASCEND_RT_VISIBLE_DEVICES`.

    Raises:
        TypeError: If a number is not an integer.
        ValueError: If `device` is unknown or a number is out of range.
        UnsupportedError: If `device` names a SoC that has no AIV kernels.
    """
    ids = validate_integers("master_ids", master_ids, -MAX_INT64 - 1, MAX_INT64)
    _check_result(
        _load_library().aclmockImitate(
            parse_device(device).name.encode(),
            validate_integer("server", server, maximum=MAX_UINT32),
            validate_integer("vector_cores", vector_cores, maximum=MAX_UINT32),
            0
            if timeout_interval_us is None
            else validate_integer("timeout_interval_us", timeout_interval_us),
            (c_int64 * len(ids))(*ids),
            len(ids),
            bool(all_visible),
        )
    )


@contextmanager
def override_link(device: int, other_device: int, link: str) -> Iterator[None]:
    """Sets the link between two devices, in both directions, inside a `with` block.

    The default is HCCS on 910B. On 910_93 it is SIO between devices 2k and 2k + 1, and HCCS_SW otherwise.
    `imitate` does not remove an override.

    Args:
        device: A physical device id, from 0 to 15.
        other_device: The physical id at the other end.
        link: `"HCCS"`, `"SIO"` or `"HCCS_SW"`, or a PCIe path: `"PIX"`, `"PIB"`, `"PHB"` or `"SYS"`.

    Raises:
        TypeError: If an id is not an integer.
        ValueError: If an id is out of range or `link` is unknown.
    """
    if link not in _LINK_TYPES:
        raise ValueError(f"link must be one of {', '.join(map(repr, _LINK_TYPES))}, not {link!r}")
    override = functools.partial(
        _load_library().aclmockOverrideLink,
        validate_integer("device", device, maximum=MAX_INT32),
        validate_integer("other_device", other_device, maximum=MAX_INT32),
    )
    previous = c_int32()
    _check_result(override(_LINK_TYPES.index(link), byref(previous)))
    try:
        yield
    finally:
        override(previous.value, byref(previous))


@contextmanager
def block_stream(stream: int) -> Iterator[None]:
    """Queues a task that blocks a stream until the `with` block ends, like a long-running operator.

    Args:
        stream: An `aclrtStream` handle, or 0 for the default stream of the current context.

    Raises:
        TypeError: If `stream` is not an integer.
        ValueError: If `stream` is not a live stream, or is capturing a graph.
    """
    handle = c_uint64()
    _check_result(_load_library().aclmockBlockStream(validate_integer("stream", stream), byref(handle)))
    try:
        yield
    finally:
        _load_library().aclmockStop(handle)


@contextmanager
def record() -> Iterator[Recording]:
    """Records the ACL calls and kernel launches of every thread inside a `with` block.

    Yields:
        The recording, which can be read both inside and after the block.
    """
    handle = c_uint64()
    _check_result(_load_library().aclmockRecord(byref(handle)))
    recording = Recording(handle.value)
    try:
        yield recording
    finally:
        recording._refresh()
        _load_library().aclmockStop(handle)


@contextmanager
def fail(
    function: str,
    code: int | str,
    *,
    after: int = 0,
    times: int | None = 1,
    message: str = "injected failure",
) -> Iterator[Failure]:
    """Makes calls of an ACL function return an error and have no effect, inside a `with` block.

    Args:
        function: The function's name, such as `"aclrtMalloc"`.
        code: The error's number or name, such as 207001 or `"ACL_ERROR_RT_MEMORY_ALLOCATION"`.
        after: Number of calls that succeed first.
        times: Number of calls that then fail; None for all.
        message: The text that `aclGetRecentErrMsg` reports.

    Yields:
        The injection, which counts the failed calls.

    Raises:
        TypeError: If `after` or `times` is not an integer.
        ValueError: If `function` or `code` is unknown, `code` is 0, or a count is negative.
    """
    handle = c_uint64()
    _check_result(
        _load_library().aclmockFail(
            function.encode(),
            _parse_error_code(code),
            message.encode(),
            validate_integer("after", after),
            MAX_UINT64 if times is None else validate_integer("times", times),
            byref(handle),
        )
    )
    failure = Failure(handle.value)
    try:
        yield failure
    finally:
        failure._refresh()
        _load_library().aclmockStop(handle)


@contextmanager
def forbid_peer_reads() -> Iterator[None]:
    """Emulates a system that forbids `process_vm_readv`, for this process, inside a `with` block."""
    previous = _load_library().aclmockForbidPeerReads(True)
    try:
        yield
    finally:
        _load_library().aclmockForbidPeerReads(previous)


def resources() -> Resources:
    """Returns the numbers of live runtime objects in this process, for leak tests."""
    counts = (c_uint64 * Resources._fields.index("events"))()
    _check_result(_load_library().aclmockGetResources(counts))
    return Resources._make([*counts, _load_library().aclmockGetEventCount()])


@functools.cache
def _load_library() -> ctypes.CDLL:
    """The dynamic loader identifies a file by its inode, so this is the instance that communicators use."""
    library = ctypes.CDLL(str(home() / "lib64" / "libacl_rt.so"))
    library.aclGetRecentErrMsg.restype = c_char_p
    library.aclmockImitate.argtypes = [
        c_char_p,
        c_uint32,
        c_uint32,
        c_uint64,
        POINTER(c_int64),
        c_size_t,
        c_int,
    ]
    library.aclmockForbidPeerReads.argtypes = [c_int]
    library.aclmockBlockStream.argtypes = [c_void_p, POINTER(c_uint64)]
    library.aclmockReadRecording.argtypes = [c_uint64]
    library.aclmockReadRecording.restype = c_char_p
    library.aclmockFail.argtypes = [c_char_p, c_int32, c_char_p, c_uint64, c_uint64, POINTER(c_uint64)]
    library.aclmockFailedCount.argtypes = [c_uint64]
    library.aclmockFailedCount.restype = c_uint64
    library.aclmockGetEventCount.restype = c_uint64
    return library


def _check_result(result: int) -> None:
    if result != 0:
        newest = _load_library().aclGetRecentErrMsg().decode(errors="replace").splitlines()[0]
        raise ValueError(newest.partition(": ")[2])


def _parse_error_code(code: int | str) -> int:
    if not isinstance(code, str):
        return validate_integer("code", code, maximum=MAX_INT32)
    value: int = _load_library().aclmockErrorCode(code.encode())
    if value < 0:
        raise ValueError(f"unknown ACL error {code!r}; names look like 'ACL_ERROR_RT_MEMORY_ALLOCATION'")
    return value


def _parse_call(entry: dict[str, Any]) -> Call:
    names = re.findall(r" (\w+)[,)]", entry["parameters"])
    values = [os.fsdecode(v.encode("latin-1")) if isinstance(v, str) else v for v in entry["arguments"]]
    return Call(entry["call"], entry["result"], dict(zip(names, values, strict=True)))


def _parse_launch(entry: dict[str, Any]) -> Launch:
    entry["attributes"] = {_LAUNCH_ATTRIBUTES[key]: value for key, value in entry["attributes"]}
    entry["args"] = entry["args"].encode("latin-1")
    return Launch(**entry)
