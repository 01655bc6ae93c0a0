"""Collectives between real processes by raw launches, each checked against NumPy."""

import contextlib
import ctypes
import functools
import os
import struct
from dataclasses import dataclass, field

import ml_dtypes  # noqa: F401  (It gives NumPy the name bfloat16.)
import numpy as np

import pyhccl_aiv as aiv
from tests.native.host_kernels.raw_device import DATA_BYTES, FLAG_BYTES, PRELOAD, Device, MiB
from tests.support.processes import RemoteObject

CCL_BYTES, USER_BYTES = 64 * MiB, 32 * MiB
# Each rank shares two allocations, so a data buffer is sometimes in its FLAG's allocation and sometimes not.
BUFFER_LOCATIONS = {
    "ccl": (0, 0),
    "data": (0, CCL_BYTES),
    "flag": (0, CCL_BYTES + DATA_BYTES),
    "input": (1, 0),
    "scratch": (1, 2 * USER_BYTES),
}
ALLOCATION_BYTES = (CCL_BYTES + DATA_BYTES + FLAG_BYTES, 5 * USER_BYTES)
REDUCTIONS = {"sum": np.add, "max": np.maximum, "min": np.minimum}
UNTOUCHED = 77
SUPERPOD_DEVICE_ID = 403
DEVICE_TO_DEVICE = 3


@dataclass(frozen=True)
class Case:
    op: str
    dtype: str
    count: int
    """The count, or for a variable-count collective the largest."""
    machine: dict = field(default_factory=dict)
    """Keywords of `explain`."""
    reduce_op: str = "sum"
    in_place: bool = False
    host_memory: bool = False


class Reference:
    """What one rank passes, and what NumPy says that it gets."""

    def __init__(self, case, rank, size, release):
        self.case, self.rank, self.size, self.release = case, rank, size, release
        # matrix[i, j] elements go from i to j.
        self.matrix = np.full((size, size), case.count)
        if case.op.endswith(("_v", "_vc")):
            uneven = np.random.default_rng(0).integers(0, case.count + 1, (size, size))
            uneven[0, :2] = case.count, 0
            self.matrix = {
                "reduce_scatter_v": np.tile(uneven[0], (size, 1)),
                "all_gather_v": np.tile(uneven[0], (size, 1)).T,
            }.get(case.op, uneven)

    def displs(self, counts):
        """Where displacements are free, shares are in reverse order with gaps between."""
        if self.case.op.endswith("_v"):
            return np.cumsum(counts[::-1] + 3)[::-1] - counts
        return np.cumsum(counts) - counts

    def send_displs(self, rank):
        sends_one = self.case.op in ("all_reduce", "broadcast", "all_gather", "all_gather_v")
        return np.zeros(self.size, int) if sends_one else self.displs(self.matrix[rank])

    @property
    def keywords(self):
        op, sent, received = self.case.op, self.matrix[self.rank], self.matrix[:, self.rank]
        keywords = {
            "all_to_all_v": {
                "send_counts": sent,
                "send_displs": self.displs(sent),
                "recv_counts": received,
                "recv_displs": self.displs(received),
            },
            "all_to_all_vc": {"send_count_matrix": self.matrix},
            "reduce_scatter_v": {"counts": sent, "displs": self.displs(sent)},
            "all_gather_v": {"counts": received, "displs": self.displs(received)},
            "broadcast": {"count": self.case.count, "root": self.size - 1},
        }.get(op, {"count": self.case.count})
        return keywords | ({"reduce_op": self.case.reduce_op} if "reduce" in op else {})

    def input(self, rank):
        # A prime period keeps long inputs cheap to make, and still shows a misplaced chunk.
        period = np.random.default_rng(rank).uniform(0, 120, 10007).astype(self.case.dtype)
        return np.resize(period, max(self.send_displs(rank) + self.matrix[rank]))

    def share(self, sender):
        return self.input(sender)[self.send_displs(sender)[self.rank] :][: self.matrix[sender, self.rank]]

    def reduce(self, shares):
        combine = REDUCTIONS[self.case.reduce_op]
        if not self.case.machine.get("deterministic") or len(shares) == 1:
            return functools.reduce(combine, shares)
        if self.case.machine.get("device") == "910_93" and self.release != "9.0":
            return combine(self.reduce(shares[0::2]), self.reduce(shares[1::2]))
        split = 1 << (len(shares) - 1).bit_length() - 1
        return combine(self.reduce(shares[:split]), self.reduce(shares[split:]))

    def output(self):
        shares = [self.share(sender) for sender in range(self.size)]
        if self.case.op == "broadcast":
            return shares[-1]
        if "reduce" in self.case.op:
            return self.reduce(shares)
        counts = self.matrix[:, self.rank]
        output = np.full(max(self.displs(counts) + counts), UNTOUCHED, self.case.dtype)
        for displ, share in zip(self.displs(counts), shares, strict=True):
            output[displ : displ + len(share)] = share
        return output

    def in_place_starts(self):
        """Where the input and the output begin in the one buffer."""
        if "gather" in self.case.op:
            return self.displs(self.matrix[:, self.rank])[self.rank], 0
        return 0, self.send_displs(self.rank)[self.rank]


class Rank(Device):
    def __init__(self, rank, size, release):
        super().__init__(index=rank % 16, server=rank // 16, release=release)
        self.rank, self.size = rank, size
        self.own = [self.allocate(size) for size in ALLOCATION_BYTES]
        self.info, self.counters = self.allocate(32 << 10), self.allocate(12)
        self.reset()

    def reset(self):
        self.tag = 0
        self.aclrtMemset(self.own[0] + BUFFER_LOCATIONS["flag"][1], FLAG_BYTES, 0, FLAG_BYTES)
        self.set_counters(0, 0, 1)

    def identify(self):
        return os.getpid(), self.get_output(
            "aclrtGetDeviceInfo", self.rank % 16, SUPERPOD_DEVICE_ID, ctype=ctypes.c_int64
        )

    def export(self, identities):
        keys = [ctypes.create_string_buffer(65) for _ in self.own]
        for address, size, key in zip(self.own, ALLOCATION_BYTES, keys, strict=True):
            self.aclrtIpcMemGetExportKey(address, size, key, len(key), 0)
            for pid, device_id in identities[: self.rank] + identities[self.rank + 1 :]:
                pids = ctypes.c_int32(pid)
                importer = struct.pack("IPN", device_id, ctypes.addressof(pids), 1)
                self.aclrtIpcMemImportPidInterServer(key, importer, 1)
        return [key.value for key in keys]

    def connect(self, keys):
        self.allocations = [
            self.own
            if rank == self.rank
            else [self.get_output("aclrtIpcMemImportByKey", after=(key, 0)) for key in pair]
            for rank, pair in enumerate(keys)
        ]

    def get_addresses(self, buffer):
        allocation, offset = BUFFER_LOCATIONS[buffer]
        return [pair[allocation] + offset for pair in self.allocations]

    def set_counters(self, *cells):
        self.write_array(self.counters, np.array(cells, "i4"))

    def get_counters(self):
        return self.read_array(self.counters, 3, "i4").tolist()

    def launch(self, case, input, output, counted=True, **changes):
        plan = plan_case(case, self.rank, self.size, self.release)
        data, flags = self.get_addresses(plan.data_buffer), self.get_addresses("flag")
        self.write_array(self.info, np.array([data, flags], "u8").T.ravel())
        self.tag = self.tag % 1000 + 1
        counters = [self.counters + 4 * cell if counted else 0 for cell in range(3)]
        plan = plan.with_addresses(
            input=input,
            output=output,
            data=data,
            flags=flags,
            info=self.info,
            counters=counters,
            tag=self.tag,
        )
        args = aiv.launcher.pack(plan.kernel, **plan.fields | changes)
        aiv.launcher.launch(
            plan.kernel,
            args,
            num_blocks=changes.get("numBlocks", plan.num_blocks),
            stream=self.stream,
            timeout=0,
            runtime="cann",
        )
        return plan.kernel.name, self.synchronize()

    def run(self, case, counted=True):
        """Checks the result, and returns the kernel's name."""
        reference = Reference(case, self.rank, self.size, self.release)
        given, expected = reference.input(self.rank), reference.output()
        in_place = case.in_place or case.op == "broadcast"
        input_start, output_start = reference.in_place_starts() if in_place else (0, len(given) + 5)

        # One image holds both buffers, so a write anywhere but the output shows too.
        image = np.full(
            max(input_start + len(given), output_start + len(expected)) + 5, UNTOUCHED, case.dtype
        )
        image[input_start:][: len(given)] = given
        expected_image = image.copy()
        expected_image[output_start:][: len(expected)] = expected

        base = image.ctypes.data if case.host_memory else self.get_addresses("input")[self.rank]
        if not case.host_memory:
            self.write_array(base, image)
        input, output = (base + int(start) * image.itemsize for start in (input_start, output_start))
        name, fault = self.launch(case, input, output, counted)
        assert fault is None, f"{case}: {fault}"
        if not case.host_memory:
            image = self.read_array(base, len(image), case.dtype)
        assert image.tobytes() == expected_image.tobytes(), (
            f"{name} gave rank {self.rank} a wrong result for {case}"
        )
        return name

    def run_sync(self, tags, *, copy_zeros_after=None):
        """Launches the one-server sync kernel with each tag. Returns why a kernel faulted, or None."""
        kernel, flags = (
            aiv.launcher.find_kernel("hccl_aiv_sync", release=self.release),
            self.get_addresses("flag"),
        )
        fields = {"buffersOut": flags, "rank": self.rank, "rankSize": self.size, "serverNum": 1, "devType": 2}
        fields |= {"numBlocks": self.size} if "numBlocks" in kernel.layout.members else {}
        for tag in tags:
            args = aiv.launcher.pack(kernel, tag=tag, **fields)
            aiv.launcher.launch(kernel, args, num_blocks=self.size, stream=self.stream, runtime="cann")
            if tag == copy_zeros_after:
                own = flags[self.rank]
                self.aclrtMemcpyAsync(own, MiB, own + MiB, MiB, DEVICE_TO_DEVICE, self.stream)
        return self.synchronize()

    def run_with_tag(self, case, tag, **changes):
        """Returns why the kernel faulted, or None."""
        self.tag = tag - 1
        return self.run_changed(case, {self.rank: changes})

    def run_changed(self, case, changes_by_rank):
        """Returns why the kernel faulted."""
        base = self.get_addresses("input")[self.rank]
        output = base if case.op == "broadcast" else base + USER_BYTES
        return self.launch(case, base, output, **changes_by_rank.get(self.rank, {}))[1]


def plan_case(case, rank, size, release):
    keywords = (
        {"release": release, "buffer_size": CCL_BYTES}
        | case.machine
        | Reference(case, rank, size, release).keywords
    )
    return aiv.explain(case.op, dtype=case.dtype, size=size, rank=rank, **keywords)


class Job:
    def __init__(self, ranks, release):
        self.ranks, self.size, self.release = ranks, len(ranks), release

    def call_each(self, method, *args, **keywords):
        for rank in self.ranks:
            rank.submit(method, *args, **keywords)
        return [rank.receive() for rank in self.ranks]

    def run(self, case, **keywords):
        (name,) = set(self.call_each("run", case, **keywords))
        return name

    def is_supported(self, case):
        try:
            plan_case(case, 0, self.size, self.release)
        except aiv.UnsupportedError:
            return False
        return True


@contextlib.contextmanager
def start_job(size, release="9.1-late"):
    with contextlib.ExitStack() as stack:
        job = Job(
            [
                stack.enter_context(RemoteObject(Rank, rank, size, release, preload=PRELOAD))
                for rank in range(size)
            ],
            release,
        )
        job.call_each("connect", job.call_each("export", job.call_each("identify")))
        yield job
