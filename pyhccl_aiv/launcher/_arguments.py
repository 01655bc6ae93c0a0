"""Packs and decodes the four argument structs, by the layouts that the compiler gave them."""

import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .._core.validation import validate_integer, validate_integers
from .._native import launcher as _native

Fields = dict[str, Any]
"""By member name: an integer, or a list of them for an array."""

_FORMATS = {(1, False): "B", (4, False): "I", (4, True): "i", (8, False): "Q"}
_ADDRESSES = ("buffersIn", "buffersOut", "input", "output", "rmaInfo")


@dataclass(frozen=True)
class Member:
    """One member of an argument struct.

    Attributes:
        name: HCCL's name for it.
        offset: Its offset in the struct, in bytes.
        itemsize: Bytes per entry.
        signed: Whether an entry is a signed integer.
        entries: The length of an array; 0 for a scalar.
    """

    name: str
    offset: int
    itemsize: int
    signed: bool
    entries: int

    def format_value(self, value: Any) -> str:
        """Returns `value` as text, with addresses in hexadecimal."""
        show = hex if self.name in _ADDRESSES or self.name.endswith("Addr") else str
        return f"[{', '.join(map(show, value))}]" if self.entries else show(value)

    @cached_property
    def _codec(self) -> struct.Struct:
        return struct.Struct(f"<{self.entries or 1}{_FORMATS[self.itemsize, self.signed]}")

    def read(self, args: bytes) -> Any:
        """Returns the member's value in the struct `args`: an integer, or a list for an array."""
        values = self._codec.unpack_from(args, self.offset)
        return list(values) if self.entries else values[0]

    def write(self, args: bytearray, value: Any) -> None:
        """Stores `value` in the struct `args`, padding a short array with zeros.

        Raises:
            TypeError: If `value` is not an integer, or for an array a sequence of integers.
            ValueError: If `value` is out of range or has too many entries.
        """
        if self.entries:
            values = validate_integers(self.name, value)
            if len(values) > self.entries:
                raise ValueError(f"{self.name} holds {self.entries} entries, not {len(values)}")
            values += [0] * (self.entries - len(values))
        else:
            value_count = 1 << 8 * self.itemsize
            minimum = -value_count // 2 if self.signed else 0
            values = [validate_integer(self.name, value, minimum, minimum + value_count - 1, allow_bool=True)]
        self._codec.pack_into(args, self.offset, *values)


@dataclass(frozen=True, repr=False, eq=False)
class Layout:
    """The layout of one argument struct.

    The words of `AivKernelArgsV3.massArgs` have the names that the other three structs give them.

    Attributes:
        name: HCCL's name for the struct.
        size: Its size, in bytes.
        members: Its members by name, in order of offset.
    """

    name: str
    size: int
    members: dict[str, Member]

    def __repr__(self) -> str:
        return f"<{self.name}, {self.size} bytes>"

    def pack(self, fields: Fields) -> bytes:
        """Returns the struct's bytes. Omitted members, the rest of a short array, and padding are zero.

        Raises:
            TypeError: If `fields` names an unknown member, or a value has the wrong type.
            ValueError: If a value does not fit its member.
        """
        args = bytearray(self.size)
        for name, value in fields.items():
            if name not in self.members:
                raise TypeError(f"{self.name} has no member {name!r}; it has {', '.join(self.members)}")
            self.members[name].write(args, value)
        return bytes(args)

    def unpack(self, args: bytes) -> Fields:
        """Returns the members of `args`. An array ends after its last rank or its last nonzero entry."""
        fields = {name: member.read(args) for name, member in self.members.items()}
        for name, values in fields.items():
            if isinstance(values, list):
                used = fields["rankSize"] ** (2 if name == "sendCountMatrix" else 1)
                while len(values) > used and values[-1] == 0:
                    values.pop()
        return fields

    def list_parameters(self) -> list[tuple[str, int, int]]:
        """Returns the name, offset and size in bytes of each parameter, as the kernel declares them.

        Each buffer address is a parameter of its own, and the count arrays together are one.
        """
        parameters: list[tuple[str, int, int]] = []
        for name, member in self.members.items():
            if name.startswith("send"):
                return [*parameters, ("extraArgs", member.offset, self.size - member.offset)]
            names = [f"{name}[{index}]" for index in range(member.entries)] or [name]
            for index, entry_name in enumerate(names):
                parameters.append((entry_name, member.offset + index * member.itemsize, member.itemsize))
        return parameters

    def format_members(self, args: bytes, *, arrays: bool) -> str:
        """Returns one line of `name=value` for either the arrays or the scalars of `args`."""
        shown = ((self.members[name], value) for name, value in self.unpack(args).items())
        return " ".join(
            f"{member.name}={member.format_value(value)}"
            for member, value in shown
            if bool(member.entries) == arrays
        )


LAYOUTS_BY_VERSION = tuple(
    tuple(
        Layout(name, size, {row[0]: Member(*row) for row in sorted(rows, key=lambda row: row[1])})
        for name, size, rows in version
    )
    for version in _native.get_layouts()
)
"""The four structs of CANN 8.5, and those of the later releases."""

LAYOUTS = LAYOUTS_BY_VERSION[-1]
STRUCT_SIZES = frozenset(layout.size for layouts in LAYOUTS_BY_VERSION for layout in layouts)


def to_argument_bytes(args: Any) -> bytes:
    try:
        view = memoryview(args)
    except TypeError:
        raise TypeError(f"the arguments must be bytes-like, not {type(args).__name__}") from None
    if view.nbytes not in STRUCT_SIZES:
        sizes = ", ".join(f"{layout.size} ({layout.name})" for layout in LAYOUTS)
        raise ValueError(f"{view.nbytes} bytes are not a kernel's arguments, whose sizes are {sizes}")
    return view.tobytes()
