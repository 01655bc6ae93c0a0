"""Compares the kernel files of an install with its release's table. It needs no device and loads nothing."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..errors import HcclError
from ..launcher import Kernel
from ..launcher._kernel_file import ParameterMetadata, read_kernel_file
from ..launcher._releases import detect_release_in, find_layout_mismatch
from ..launcher._table import get_release_kernels


@dataclass(frozen=True)
class KernelFile:
    path: Path
    machine: str
    """What the code is for: "Ascend", or another machine's ELF name. Empty if the file is unreadable."""
    found: list[str]
    """The collectives' kernels that both the file and the release's table have."""
    missing: list[str]
    extra: list[str]
    problem: str
    """Why the file cannot be read, or empty."""


@dataclass(frozen=True)
class Install:
    release: str
    version: str | None
    """What hcomm's `version.info` says, which does not identify the release."""
    files: list[KernelFile]
    """The release's kernel files, then any other `hccl_aiv_*.o`."""
    expected_kernel_count: int
    argument_layout: str
    """Whether the kernels' parameter metadata confirms the argument structs, as a sentence."""
    has_layout_mismatch: bool

    @property
    def kernel_count(self) -> int:
        return sum(len(file.found) for file in self.files)


def inspect_install(directory: str | os.PathLike[str]) -> Install:
    """Takes an install's root or its `lib64`. Raises `HcclError` if its release is not supported."""
    root = Path(directory)
    lib64 = root / "lib64" if (root / "lib64").is_dir() else root
    release = detect_release_in(lib64)
    kernels = list(get_release_kernels(release).values())
    file_names = [kernel.binary for kernel in kernels] + sorted(p.name for p in lib64.glob("hccl_aiv_*.o"))
    files = []
    metadata: dict[str, ParameterMetadata] = {}
    for file_name in dict.fromkeys(file_names):
        file, file_metadata = _compare_file(lib64 / file_name, [k for k in kernels if k.binary == file_name])
        files.append(file)
        metadata |= file_metadata
    collective_count = sum(kernel.op != "sync" for kernel in kernels)
    return Install(
        release, _read_version(lib64), files, collective_count, *_describe_layout(kernels, metadata)
    )


def _compare_file(path: Path, expected: list[Kernel]) -> tuple[KernelFile, dict[str, ParameterMetadata]]:
    expected_names = [kernel.name for kernel in expected]
    try:
        contents = read_kernel_file(path)
    except HcclError as error:
        return KernelFile(path, "", [], expected_names, [], str(error)), {}
    names = contents.kernel_names
    found = [kernel.name for kernel in expected if kernel.name in names and kernel.op != "sync"]
    missing = [name for name in expected_names if name not in names]
    extra = sorted(names - {*expected_names, "hccl_aiv_sync_rdma"})  # Only the RDMA algorithms use that one.
    metadata = {name: entry for name, entry in contents.metadata.items() if name in expected_names}
    return KernelFile(path, contents.machine, found, missing, extra, ""), metadata


def _describe_layout(kernels: list[Kernel], metadata: dict[str, ParameterMetadata]) -> tuple[str, bool]:
    for kernel in kernels:
        if kernel.name in metadata and (mismatch := find_layout_mismatch(kernel, metadata[kernel.name])):
            return f"mismatch: {mismatch}", True
    offset_count = sum(entry.parameters is not None for entry in metadata.values())
    size_count = sum(entry.total_size is not None for entry in metadata.values())
    if offset_count == len(kernels):
        return "verified: every kernel's parameter metadata matches", False
    if offset_count or size_count:
        counts = f"of {len(kernels)} kernels, {size_count} record their size and {offset_count} their offsets"
        return f"partly verified: {counts}, and those match", False
    return "unverified: the kernel files have no parameter metadata", False


def _read_version(lib64: Path) -> str | None:
    with contextlib.suppress(OSError):
        text = (lib64.parent / "share/info/hcomm/version.info").read_text(errors="replace")
        if match := re.search(r"^Version=(.*)", text, re.MULTILINE):
            return match[1]
    return None
