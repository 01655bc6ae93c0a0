"""Records that describe one launch."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ._arguments import Fields
from ._table import ArgsType, Kernel


@dataclass(frozen=True)
class Launch:
    """What the launcher passes to the ACL runtime for one collective.

    Attributes:
        kernel: The kernel that runs.
        args: The bytes of its argument struct.
        timeout_us: The kernel's timeout, in microseconds.
        num_blocks: The number of blocks, each of which runs on one vector core.
    """

    kernel: Kernel
    args: bytes = field(repr=False)
    timeout_us: int
    num_blocks: int

    @cached_property
    def fields(self) -> Fields:
        """`args`, decoded by HCCL's member names. An array ends after the last rank."""
        return self.kernel.layout.unpack(self.args)

    @property
    def cross_node(self) -> bool:
        """Whether the kernel finds its peers through the INFO table, and not in its arguments."""
        if self.kernel.args_type != ArgsType.SERVER:
            return True
        return (
            self.kernel.op == "all_to_all"
            and self._read_member("serverNum") > 1
            and self._read_member("devType") == 4
        )

    def _read_member(self, name: str) -> Any:
        return self.kernel.layout.members[name].read(self.args)


@dataclass(frozen=True)
class LaunchEvent(Launch):
    """A launch that has been queued, as the profiler receives it.

    Attributes:
        stream: The `aclrtStream` handle; 0 is the context's default stream.
        communicator: The name of the communicator.
        begin_ns: When the launcher began to queue it, on the clock of `time.monotonic_ns`.
        end_ns: When it was queued. The kernel runs later.
    """

    stream: int
    communicator: str
    begin_ns: int
    end_ns: int

    @property
    def rank(self) -> int:
        """The launching rank."""
        return int(self._read_member("rank"))

    @property
    def tag(self) -> int:
        """The launch's sequence number, from 1 to 1000."""
        return int(self._read_member("tag"))

    @property
    def nbytes(self) -> int:
        """The size that HCCL's profiler reports: `len` elements, in bytes."""
        return int(self._read_member("len")) * self.kernel.data_type.itemsize

    @property
    def flag_address(self) -> int:
        """The address of this rank's FLAG buffer; 0 for an RDMA launch whose rank has no slot."""
        slots = self._read_member("buffersOut")
        slot = 0 if self.cross_node else self.rank
        return int(slots[slot]) if slot < len(slots) else 0
