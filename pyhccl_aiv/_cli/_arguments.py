"""Shows an argument struct member by member, for `explain` and `decode`."""

from .._core import dtypes
from .._core.devices import DEVICE_TYPES
from .._inspection.call import NO_REDUCE_OP, REDUCE_OPS
from ..launcher._arguments import Fields, Layout
from ._output import format_size, print_table

_NO_ROOT = 0xFFFFFFFF
_MEANINGS = {
    "dataType": {entry.code: entry.name for entry in dtypes.DATA_TYPES},
    "reduceOp": {code: name for name, code in REDUCE_OPS.items()} | {NO_REDUCE_OP: "none"},
    "devType": {device.code: device.name for device in DEVICE_TYPES},
    "isOpBase": {0: "graph mode", 1: "op-base mode"},
    "aivRdmaStep": {-1: "no RDMA"},
    "root": {_NO_ROOT: "none"},
    "tag": {1: "the flags are cleared first"},
}


def print_members(layout: Layout, fields: Fields) -> None:
    rows = (
        (member.offset, name, member.format_value(fields[name]), _describe_value(name, fields))
        for name, member in layout.members.items()
    )
    print_table(("offset", "member", "value", "meaning"), rows, right=("offset",))


def _describe_value(name: str, fields: Fields) -> str:
    if name == "bufferSize":
        return format_size(fields[name])
    return _MEANINGS[name].get(fields[name], "") if name in _MEANINGS else ""
