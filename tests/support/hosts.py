"""A communicator that spans two emulated hosts."""

import os

import numpy as np

import pyhccl_aiv as aiv
from pyhccl_aiv._communicator import ControlBlock, Options, connect, create_memory_file


def connect_as_two_hosts(world, device="910_93"):
    """Ranks 0 and 1 share no host memory with ranks 2 and 3. `world` replaces the launcher's store."""
    host, local_rank = divmod(world.rank, 2)
    fd = create_memory_file("control-block")
    pid, first_fd = world.all_gather(np.array([[os.getpid(), fd]]))[2 * host]
    control_block = ControlBlock(os.open(f"/proc/{pid}/fd/{first_fd}", os.O_RDWR), local_rank, 2)
    aiv.mock.imitate(device, server=host)

    def gather(message):
        return [row.tobytes() for row in world.all_gather(np.frombuffer(message, np.uint8)[None])]

    options, host_ranks = Options(runtime="cann", timeout=60), [2 * host, 2 * host + 1]
    return connect(control_block, world.rank, 4, options, host_ranks=host_ranks, gather_across_hosts=gather)
