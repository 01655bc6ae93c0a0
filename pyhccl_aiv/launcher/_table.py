"""The AIV kernels of each CANN release."""

import difflib
import enum
import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, SupportsIndex

from .._core import dtypes
from .._native import launcher as _native
from ._arguments import LAYOUTS_BY_VERSION, Fields, Layout, to_argument_bytes

if TYPE_CHECKING:
    import numpy as np

RELEASES = _native.RELEASES
"""The names of the supported CANN releases, oldest first."""
DEFAULT_RELEASE = _native.DEFAULT_RELEASE

_SYNC_DATA_TYPE = dtypes.DataType("void", 255, 0, ())


class ArgsType(enum.IntEnum):
    """HCCL's `KernelArgsType`: the family of a kernel's argument struct."""

    SERVER = 0
    SUPERPOD = 1
    SIMPLE = 2

    @classmethod
    def _missing_(cls, value: object) -> "ArgsType":
        name = str(value).strip().upper().removeprefix("ARGS_TYPE_")
        if name not in cls.__members__:
            raise ValueError(f"args_type must be server, superpod or simple, not {value!r}")
        return cls[name]


@dataclass(frozen=True)
class Kernel:
    """One AIV kernel.

    Attributes:
        name: Its symbol, such as `aiv_all_reduce_half`.
        binary: The file in the install's `lib64` that holds it.
        op: The collective that it runs; `"sync"` for a kernel that only clears the flags.
        args_type: The family of its argument struct.
        stub_key: The key under which HCCL registers it.
        data_type: Its element type, with HCCL's code for it.
        layout: The argument struct that it takes.
    """

    name: str
    binary: str
    op: str
    args_type: ArgsType
    stub_key: int
    data_type: dtypes.DataType = field(repr=False)
    layout: Layout = field(repr=False)
    _release: str = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(find_kernel, release=self._release), (self.name,)

    @property
    def dtype(self) -> "np.dtype[Any]":
        """The element type as a NumPy dtype."""
        return self.data_type.numpy

    @property
    def registered(self) -> bool:
        """Whether a runtime in this process has it registered now."""
        return _native.is_registered(self.name)


COMMANDS = {op: command for _, _, op, command, *_ in _native.list_kernels(DEFAULT_RELEASE)}
"""Each collective's `HcclCMDType` value."""

_interned_kernels: dict[Kernel, Kernel] = {}


def validate_release(release: object) -> str:
    if not isinstance(release, str) or release not in RELEASES:
        raise ValueError(f"release must be one of {', '.join(map(repr, RELEASES))}, not {release!r}")
    return release


@functools.cache
def get_release_kernels(release: str) -> dict[str, Kernel]:
    """Returns a release's kernels by name, sync kernels included. Releases share equal `Kernel` objects."""
    table = {}
    for name, binary, op, command, dtype, args_type, version, struct in _native.list_kernels(release):
        data_type = _SYNC_DATA_TYPE if op == "sync" else dtypes.DATA_TYPES[dtype]
        key, layout = _native.stub_key(command, dtype, args_type), LAYOUTS_BY_VERSION[version][struct]
        kernel = Kernel(name, binary, op, ArgsType(args_type), key, data_type, layout, release)
        table[name] = _interned_kernels.setdefault(kernel, kernel)
    return table


def _list_search_order(release: str | None) -> tuple[str, ...]:
    return (DEFAULT_RELEASE, *reversed(RELEASES)) if release is None else (validate_release(release),)


def find_layout(size: int, release: str | None = None) -> tuple[Layout, str]:
    """Returns the struct of `size` bytes and the first release that has it. A release's sizes all differ."""
    for candidate in _list_search_order(release):
        for kernel in get_release_kernels(candidate).values():
            if kernel.layout.size == size:
                return kernel.layout, candidate
    raise ValueError(f"{size} bytes are not a kernel's arguments on CANN {release}")


def parse_collective_name(op: str) -> str:
    """Returns the canonical name for a spelling such as `all_to_all_v`, `all-to-all-v` or `AllToAllV`."""
    letters = "".join(filter(str.isalnum, str(op))).lower().removeprefix("hcclcmd").removeprefix("hccl")
    for name in COMMANDS:
        if name.replace("_", "") == letters:
            return name
    raise ValueError(f"no AIV kernel runs {op!r}; the collectives are {', '.join(sorted(COMMANDS))}")


def kernels(
    op: str | None = None,
    dtype: object = None,
    args_type: int | str | None = None,
    *,
    release: str = DEFAULT_RELEASE,
) -> list[Kernel]:
    """Lists the collectives' kernels that match every given filter. It loads no runtime.

    Args:
        op: A collective, such as `"all_to_all_v"`.
        dtype: An element type: a name, or a NumPy or PyTorch dtype.
        args_type: An `ArgsType`, or its name or value.
        release: A CANN release, one of `launcher.RELEASES`.

    Returns:
        The kernels, in HCCL's order of registration.

    Raises:
        ValueError: If an argument names no collective, element type, family or release.
    """
    requested_op = None if op is None else parse_collective_name(op)
    requested_type = None if dtype is None else dtypes.parse_dtype(dtype)
    requested_args = None if args_type is None else ArgsType(args_type)  # type: ignore[arg-type]
    return [
        kernel
        for kernel in get_release_kernels(validate_release(release)).values()
        if kernel.op != "sync"
        and requested_op in (None, kernel.op)
        and requested_type in (None, kernel.data_type)
        and requested_args in (None, kernel.args_type)
    ]


def find_kernel(kernel: Kernel | str | int, *, release: str | None = None) -> Kernel:
    """Returns the kernel with a given name or stub key.

    Args:
        kernel: A name or a stub key. A `Kernel` is returned unchanged.
        release: A CANN release, one of `RELEASES`. The default is 9.1-late, or for a kernel that it lacks,
            the newest release that has it.

    Raises:
        TypeError: If `kernel` has another type.
        ValueError: If there is no such kernel or release.
    """
    if isinstance(kernel, Kernel):
        return kernel
    if not isinstance(kernel, str | SupportsIndex):
        raise TypeError(
            f"a kernel is given as a Kernel, a name or a stub key, not as {type(kernel).__name__}"
        )
    releases = _list_search_order(release)
    for table in map(get_release_kernels, releases):
        if isinstance(kernel, str):
            found = table.get(kernel)
        else:
            found = next((candidate for candidate in table.values() if candidate.stub_key == kernel), None)
        if found:
            return found
    scope = "" if release is None else f" in CANN {release}"
    if not isinstance(kernel, str):
        raise ValueError(f"no kernel{scope} has the stub key {kernel:#x}")
    matches = difflib.get_close_matches(kernel[:80], get_release_kernels(releases[0]), 1)
    hint = "".join(f"; did you mean {name}?" for name in matches)
    raise ValueError(f"there is no kernel named {kernel!r}{scope}{hint}")


def stub_key(op: str, dtype: object, args_type: int | str = ArgsType.SERVER) -> int:
    """Returns HCCL's registration key, command * 2**40 + data type * 2**20 + args type.

    There need not be a kernel with that key.

    Args:
        op: A collective, such as `"all_to_all_v"`.
        dtype: An element type.
        args_type: An `ArgsType`, or its name or value.

    Raises:
        ValueError: If an argument names no collective, element type or family.
    """
    family = ArgsType(args_type)  # type: ignore[arg-type]
    return _native.stub_key(COMMANDS[parse_collective_name(op)], dtypes.parse_dtype(dtype).code, family)


def pack(kernel: Kernel | str | int, /, **fields: Any) -> bytes:
    """Returns the bytes of a kernel's argument struct.

    Args:
        kernel: A `Kernel`, its name or its stub key.
        **fields: Members by HCCL's names. `dataType` defaults to the kernel's, `aivRdmaStep` to -1 (no RDMA)
            and all others to zero.

    Raises:
        TypeError: If the struct has no such member, or a value has the wrong type.
        ValueError: If a value does not fit its member.
    """
    found = find_kernel(kernel)
    defaults = {"dataType": found.data_type.code}
    if "aivRdmaStep" in found.layout.members:
        defaults["aivRdmaStep"] = -1
    return found.layout.pack(defaults | fields)


def unpack(args: Any, *, release: str | None = None) -> Fields:
    """Decodes the bytes of any argument struct, which is identified by its size.

    Args:
        args: A bytes-like object.
        release: A CANN release, one of `RELEASES`. It is needed only for the `AivKernelArgsV3` of 8.5, which
            has the size of the later one.

    Returns:
        The members by HCCL's names. An array is a list that ends after the last rank.

    Raises:
        TypeError: If `args` is not bytes-like.
        ValueError: If no struct has that size.
    """
    packed = to_argument_bytes(args)
    return find_layout(len(packed), release)[0].unpack(packed)
