"""The NPU types that have AIV kernels, their names and their rank limits."""

from dataclasses import dataclass

from .._native import launcher as _native

MAX_RANKS = 768
"""Ranks in a superpod, the largest communicator."""


@dataclass(frozen=True)
class DeviceType:
    """An NPU type: its canonical name, HCCL's `DevType` value and the most ranks on one server."""

    name: str
    code: int
    ranks_per_server: int


ASCEND_910B = DeviceType("910B", 2, 8)
ASCEND_910_93 = DeviceType("910_93", 4, 16)
DEVICE_TYPES = (ASCEND_910B, ASCEND_910_93)

_BY_NAME = dict.fromkeys(("910B", "A2"), ASCEND_910B) | dict.fromkeys(
    ("910_93", "91093", "910C", "A3"), ASCEND_910_93
)


def parse_device(device: object) -> DeviceType:
    """Returns the type for a canonical name, a product name (`A2`) or a SoC name (`Ascend910B3`)."""
    name = str(device).strip().upper().replace("-", "_").removeprefix("DEV_TYPE_")
    if name in _BY_NAME:
        return _BY_NAME[name]
    if name.startswith("ASCEND"):
        code = _native.parse_device_type("Ascend" + name.removeprefix("ASCEND"))
        return next(entry for entry in DEVICE_TYPES if entry.code == code)
    raise ValueError(f"device must be '910B', '910_93' or a SoC name such as 'Ascend910B3', not {device!r}")
