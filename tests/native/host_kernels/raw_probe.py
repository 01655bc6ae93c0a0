"""One rank whose peers never launch, which is enough to see whether a kernel accepts a launch."""

import contextlib
import os
from dataclasses import dataclass

import numpy as np

import pyhccl_aiv as aiv
from tests.native.host_kernels.raw_device import CCL_PADDING_BYTES, FLAG_BYTES, Device


@dataclass(frozen=True)
class At:
    """A placeholder for an address: that of a member in the unchanged launch, plus an offset."""

    member: str
    offset: int = 0
    index: int | None = None

    def resolve(self, fields):
        base = fields[self.member] if self.index is None else fields[self.member][self.index]
        return base + self.offset


def count_user_elements(fields, op):
    """How long the input and the output must be."""
    size, rank, count = fields["rankSize"], fields["rank"], fields["len"]

    def end(side):
        parts = zip(fields[f"{side}Displs"], fields[f"{side}Counts"], strict=True)
        return max((displ + length for displ, length in parts if length), default=0)

    if op == "all_to_all_vc":
        matrix = fields["sendCountMatrix"]
        return sum(matrix[rank * size :][:size]), sum(matrix[rank::size])
    if op.endswith("_v"):
        return (
            fields["recvCounts"][rank] if op == "all_gather_v" else end("send"),
            fields["sendCounts"][rank] if op == "reduce_scatter_v" else end("recv"),
        )
    return (
        count * (size if op in ("reduce_scatter", "all_to_all") else 1),
        count * (size if op in ("all_gather", "all_to_all") else 1),
    )


class Probe(Device):
    """It calls ACL itself, as the launcher would catch some of these launches first."""

    def __init__(self, release="9.1-late"):
        # Otherwise kernels may write host memory, and a damaged output address could point into Python.
        os.environ["PYHCCL_AIV_MOCK_STRICT"] = "1"
        super().__init__(release=release)
        assert aiv.mock.is_strict()
        self.functions, self.pads_ccl = {}, True
        kernels = aiv.kernels(release=release)
        for binary in {kernel.binary for kernel in kernels}:
            path = bytes(aiv.launcher.binary_path(binary, runtime="cann"))
            handle = self.get_output("aclrtBinaryLoadFromFile", path, None)
            for name in (kernel.name for kernel in kernels if kernel.binary == binary):
                self.functions[name] = self.get_output("aclrtBinaryGetFunction", handle, name.encode())

    @contextlib.contextmanager
    def allocate_buffers(self, kernel, fields, data_buffer, cross_node):
        """Each buffer is exactly as long as it must be, and null where that is nothing."""
        with contextlib.ExitStack() as stack:

            def allocate(size):
                if size == 0:
                    return 0
                address = self.get_output("aclrtMalloc", after=(size, 0))
                stack.callback(self.aclrtFree, address)
                return address

            size, rank, itemsize = fields["rankSize"], fields["rank"], kernel.data_type.itemsize
            input_bytes, output_bytes = (itemsize * count for count in count_user_elements(fields, kernel.op))
            input = allocate(input_bytes)
            output = input if kernel.op == "broadcast" else allocate(output_bytes)

            # The peers do nothing, so they can share their buffers.
            padded = kernel.op == "all_reduce" and cross_node and data_buffer == "ccl" and self.pads_ccl
            peer_bytes = own_bytes = fields["bufferSize"] + padded * CCL_PADDING_BYTES
            if data_buffer == "input":
                peer_bytes = max(peer_bytes, output_bytes, fields.get("maxCount", 0) * itemsize)
            data, flags = [allocate(peer_bytes)] * size, [allocate(FLAG_BYTES)] * size
            data[rank] = input if data_buffer == "input" and input else allocate(own_bytes)
            flags[rank] = allocate(FLAG_BYTES)
            buffers = {"buffersIn": data, "buffersOut": flags}
            if cross_node:
                info = allocate(16 * (size + 1))
                self.write_array(info, np.array([data, flags], "u8").T.ravel())
                buffers = {"buffersIn": [data[rank]], "buffersOut": [flags[rank], info]}

            cells = allocate(12)
            counters = {"headCounterAddr": cells, "tailCounterAddr": cells + 4, "addOneAddr": cells + 8}
            yield fields | buffers | counters | {"input": input, "output": output}

    def start(self, name, args, blocks):
        """Runs the kernel's first slice and aborts it. Returns why it faulted, or None."""
        function = self.functions[name]
        self.aclrtLaunchKernelWithHostArgs(function, blocks, self.stream, None, args, len(args), 0, 0)
        self.get_output("aclrtStreamQuery", self.stream)
        self.aclrtStreamAbort(self.stream)
        return self.synchronize()

    def try_launch(self, name, fields, data_buffer, cross_node, changes=None, block_count=None):
        """`changes` go to the struct's members, or to `blocks`, `args_bytes`, `cores` or the `info` table."""
        kernel = aiv.launcher.find_kernel(name, release=self.release)
        with self.allocate_buffers(kernel, fields, data_buffer, cross_node) as good:

            def resolve(value):
                if isinstance(value, dict):
                    return {index: resolve(entry) for index, entry in value.items()}
                return value.resolve(good) if isinstance(value, At) else value

            changes = resolve(changes or {})
            for index, entry in changes.pop("info", {}).items():
                self.write_array(good["buffersOut"][1] + 8 * index, np.array([entry], "u8"))
            blocks = changes.pop("blocks", changes.get("numBlocks", good.get("numBlocks", block_count)))
            args_bytes = changes.pop("args_bytes", kernel.layout.size)
            self.use_cores(changes.pop("cores", 48))
            for member, value in changes.items():
                if isinstance(value, dict):
                    changes[member] = [value.get(index, entry) for index, entry in enumerate(good[member])]
            return self.start(name, kernel.layout.pack(good | changes).ljust(args_bytes)[:args_bytes], blocks)

    def use_cores(self, cores):
        """A stream keeps the core count that it was created with."""
        aiv.mock.imitate("910_93", vector_cores=cores)
        self.aclrtDestroyStream(self.stream)
        self.stream = self.get_output("aclrtCreateStream")

    def try_plan(self, call, changes=None):
        plan = aiv.explain(**{"release": self.release} | call)
        return self.try_launch(
            plan.kernel.name, plan.fields, plan.data_buffer, plan.cross_node, changes, plan.num_blocks
        )

    def try_plan_without_padding(self, call):
        self.pads_ccl = False
        fault = self.try_plan(call)
        self.pads_ccl = True
        return fault

    def try_plan_without_buffers(self, call):
        plan = aiv.explain(**call, release=self.release)
        self.use_cores(call["cores"])
        return self.start(plan.kernel.name, plan.args, plan.num_blocks)

    def fuzz(self, call, seed, rounds):
        """Damages a good launch in many ways. Returns each fault, or None where the kernel accepted it."""
        rng = np.random.default_rng(seed)
        plan = aiv.explain(**call)
        self.use_cores(48)
        layout, outcomes = plan.kernel.layout, []
        with self.allocate_buffers(plan.kernel, plan.fields, plan.data_buffer, plan.cross_node) as good:
            own = [value for member in good.values() for value in np.ravel(np.array(member, object))]
            edges = [
                (1 << bits) + step
                for bits in (0, 3, 4, 10, 20, 31, 32, 35, 56, 61, 63, 64)
                for step in (-1, 0)
            ]
            for _ in range(rounds):
                args = bytearray(layout.pack(good))
                for member in rng.choice(list(layout.members.values()), rng.integers(1, 4)):
                    at = member.offset + member.itemsize * rng.integers(
                        min(member.entries, call["size"] + 1) or 1
                    )
                    before = int.from_bytes(args[at : at + member.itemsize], "little")
                    after = [
                        before + int(rng.integers(-9, 10)),
                        before ^ 1 << int(rng.integers(8 * member.itemsize)),
                        own[rng.integers(len(own))] + int(rng.choice([0, 0, 4, 64, -64])),
                        edges[rng.integers(len(edges))],
                        int.from_bytes(rng.bytes(8), "little"),
                    ][rng.integers(5)]
                    args[at : at + member.itemsize] = (after % 2**64).to_bytes(8, "little")[: member.itemsize]
                if rng.random() < 0.03:
                    args = rng.bytes(len(args))
                outcomes.append(self.start(plan.kernel.name, bytes(args), plan.num_blocks))
        return outcomes
