"""Reads the symbols and parameter metadata of a kernel file, without loading it into a runtime."""

import io
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from .._native import launcher as _native
from ..errors import HcclError

_ASCEND_MACHINE = 0x1029
_HCCL_E_OPEN_FILE_FAILURE = 10
_METADATA_PREFIX = ".ascend.meta."
_ARGUMENT_SIZE_SECTION = "__CCE_KernelArgSize"
_PARAMETER_SUMMARY, _PARAMETER_INFO = 16, 17


@dataclass
class ParameterMetadata:
    """What a kernel file records about one kernel's arguments. Sizes and offsets are in bytes."""

    total_size: int | None = None
    parameter_count: int | None = None
    parameters: list[tuple[int, int]] | None = None
    """The offset and size of each parameter, in order."""


@dataclass(frozen=True)
class KernelFileContents:
    machine: str
    """`"Ascend"`, or another machine's ELF name."""
    kernel_names: set[str]
    metadata: dict[str, ParameterMetadata]
    """By kernel name. A kernel may have none."""


def read_kernel_file(path: Path) -> KernelFileContents:
    """Raises `HcclError`, naming `path`, if the file is missing or is not a readable ELF file."""
    contents = _native.read_binary(path)
    try:
        return _parse_elf(ELFFile(io.BytesIO(contents)))
    except Exception as error:  # A damaged file makes the ELF reader raise errors of many kinds.
        raise HcclError(f"{path} is not a readable ELF file: {error}", _HCCL_E_OPEN_FILE_FAILURE) from None


def _parse_elf(elf: ELFFile) -> KernelFileContents:
    sections = list(elf.iter_sections())
    metadata = {
        _remove_core_suffix(section.name.removeprefix(_METADATA_PREFIX)): _parse_metadata(section.data())
        for section in sections
        if section.name.startswith(_METADATA_PREFIX)
    }
    functions = set()
    tables = (section for section in sections if isinstance(section, SymbolTableSection))
    for symbol in (symbol for table in tables for symbol in table.iter_symbols()):
        if not symbol.name or not isinstance(symbol["st_shndx"], int):  # It is undefined or absolute.
            continue
        section, kind = sections[symbol["st_shndx"]], symbol["st_info"]
        if (kind["type"], kind["bind"]) == ("STT_FUNC", "STB_GLOBAL"):
            if symbol["st_other"]["visibility"] != "STV_HIDDEN":
                functions.add(_remove_core_suffix(symbol.name))
        elif section.name == _ARGUMENT_SIZE_SECTION and symbol.name.endswith("__"):
            entry = metadata.setdefault(_remove_core_suffix(symbol.name[:-2]), ParameterMetadata())
            if entry.total_size is None:
                offset = symbol["st_value"] - section["sh_addr"]
                (entry.total_size,) = struct.unpack_from("<I", section.data(), offset)

    # <kernel>_1 to <kernel>_4 are a kernel's entry points for fusion, with another calling convention.
    names = {name for name in functions if not (re.search(r"_\d$", name) and name[:-2] in functions)}
    machine = "Ascend" if elf["e_machine"] == _ASCEND_MACHINE else str(elf["e_machine"]).removeprefix("EM_")
    return KernelFileContents(machine, names, metadata)


def _remove_core_suffix(symbol_name: str) -> str:
    return re.sub(r"_mix_ai[cv]$", "", symbol_name)


def _parse_metadata(section: bytes) -> ParameterMetadata:
    metadata, parameters = ParameterMetadata(), []
    for record_type, payload in _iterate_records(section):
        if record_type == _PARAMETER_SUMMARY:
            metadata.parameter_count, metadata.total_size = struct.unpack_from("<IQ", payload)
        elif record_type == _PARAMETER_INFO:
            parameters.append(struct.unpack_from("<4x3I", payload))  # Ordinal, offset and size.
    metadata.parameters = [(offset, size) for _, offset, size in sorted(parameters)] or None
    return metadata


def _iterate_records(section: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields each record's type and payload, which follow a header of two 16-bit integers."""
    offset = 0
    while offset + 4 <= len(section):
        record_type, length = struct.unpack_from("<HH", section, offset)
        yield record_type, section[offset + 4 : offset + 4 + length]
        offset += 4 + length
