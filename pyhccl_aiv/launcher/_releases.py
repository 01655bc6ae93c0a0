"""Identifies the CANN release of an install, and checks its kernels' arguments against that release.

Version numbers are ambiguous (three releases call themselves 9.1.0), so the files and symbols decide.
"""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

from .. import mock
from .._native import launcher as _native
from ..errors import HcclError
from ._table import DEFAULT_RELEASE, Kernel, get_release_kernels

if TYPE_CHECKING:
    from ._kernel_file import KernelFileContents, ParameterMetadata

SKIP_LAYOUT_CHECK_VARIABLE = "PYHCCL_AIV_SKIP_LAYOUT_CHECK"

_HCCL_E_UNAVAIL = 7
_COMBINED_FILE = "hccl_aiv_op_ascend910B.o"
_COMBINED_RELEASES = {(): "9.0", ("hccl_aiv_sync", "hccl_aiv_sync_cn"): "8.5"}
"""By the sync kernels that the combined file defines."""


def _read_file(path: Path) -> "KernelFileContents":
    from ._kernel_file import read_kernel_file  # The ELF reader is slow to import, and the mock needs none.

    return read_kernel_file(path)


def detect_release_in(lib64: Path) -> str:
    """Returns the release of the kernel files in `lib64`. Raises `HcclError` if it is not supported.

    A missing or damaged file of one collective is left for registration or inspection to report.
    """
    file_names = sorted(path.name for path in lib64.glob("hccl_aiv_*.o"))

    def has_kernel(op: str, suffix: str) -> bool:
        with contextlib.suppress(HcclError):
            return f"aiv_{op}_{suffix}" in _read_file(lib64 / f"hccl_aiv_{op}_op.o").kernel_names
        return False

    if _COMBINED_FILE in file_names and "hccl_aiv_all_reduce_op.o" not in file_names:
        names = _read_file(lib64 / _COMBINED_FILE).kernel_names
        sync_kernels = tuple(sorted(name for name in names if name.startswith("hccl_aiv_sync")))
        if sync_kernels in _COMBINED_RELEASES:
            return _COMBINED_RELEASES[sync_kernels]
        problem = f"{_COMBINED_FILE} defines {', '.join(sync_kernels)}"
        if "hccl_aiv_sync_rdma" in sync_kernels:
            problem += ", as that of 9.0.0-beta.1 does, which has argument structs of its own"
    elif any(kernel.binary in file_names for kernel in get_release_kernels(DEFAULT_RELEASE).values()):
        if "hccl_aiv_sync_op.o" in file_names:
            return "9.1-early" if has_kernel("all_gather", "double") else "9.1-early-102"
        return "9.2" if has_kernel("broadcast", "cn_half") else "9.1-late"
    else:
        problem = f"its kernel files are {', '.join(file_names)}" if file_names else "it has no hccl_aiv_*.o"
    raise HcclError(f"{lib64} is not a supported CANN release (8.5.0 to 9.2): {problem}", _HCCL_E_UNAVAIL)


def find_layout_mismatch(kernel: Kernel, metadata: "ParameterMetadata") -> str | None:
    """Returns how the kernel's recorded parameters differ from the struct that it is given, or None."""
    expected = kernel.layout.list_parameters()
    comparisons: list[tuple[str, int | None, int | None]] = [
        ("the size of its arguments", _round_size(metadata.total_size), kernel.layout.size),
        ("its parameter count", metadata.parameter_count, len(expected)),
    ]
    if metadata.parameters is not None:
        comparisons.append(("its parameter count", len(metadata.parameters), len(expected)))
        for (offset, size), (name, own_offset, own_size) in zip(metadata.parameters, expected, strict=False):
            comparisons.append((f"the offset of {name}", offset, own_offset))
            comparisons.append((f"the size of {name}", _round_size(size), _round_size(own_size)))
    for subject, recorded, own in comparisons:
        if recorded not in (None, own):
            return f"{kernel} records {recorded} as {subject}, but {kernel.layout.name} has {own}"
    return None


def _round_size(size: int | None) -> int | None:
    return None if size is None else -(-size // 8) * 8


def _check_layouts(lib64: Path, release: str) -> None:
    metadata: dict[str, ParameterMetadata] = {}
    release_kernels = get_release_kernels(release).values()
    for binary in dict.fromkeys(kernel.binary for kernel in release_kernels):
        with contextlib.suppress(HcclError):  # Registration reports it, with the runtime's message.
            metadata |= _read_file(lib64 / binary).metadata
    for kernel in release_kernels:
        if kernel.name in metadata and (mismatch := find_layout_mismatch(kernel, metadata[kernel.name])):
            raise HcclError(
                f"the kernels in {lib64} do not take the arguments of CANN {release}: {mismatch}. "
                f"{SKIP_LAYOUT_CHECK_VARIABLE}=1 launches them regardless, which can corrupt memory",
                _HCCL_E_UNAVAIL,
            )


def _detect_for_registration(home: Path) -> tuple[str | None, str]:
    """Returns the release, or None and the reason to reject the install."""
    if home == mock.home().resolve():
        return DEFAULT_RELEASE, ""
    try:
        release = detect_release_in(home / "lib64")
        if os.environ.get(SKIP_LAYOUT_CHECK_VARIABLE) != "1":
            _check_layouts(home / "lib64", release)
    except HcclError as error:
        return None, str(error)
    return release, ""


_native.register_release_detector(_detect_for_registration)
