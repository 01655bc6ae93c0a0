"""Two ranks' messages to each other may use different protocols, and every mix must work."""

import contextlib

import numpy as np
import pytest

import pyhccl_aiv as aiv

KiB, MiB = 1 << 10, 1 << 20
# Each side of each size at which a message changes protocol.
THRESHOLDS = [48, KiB - 1, 8 * KiB - 1, 128 * KiB, 384 * KiB, 512 * KiB - 1, 8 * MiB - 1, 16 * MiB - 1]
SIZES = [0, *THRESHOLDS, *(edge + 1 for edge in THRESHOLDS)]
PATTERN_BYTES = 17 * MiB


def mix_protocols(comm, ranks_without_peer_reads):
    me, ranks = comm.rank, range(comm.size)
    random = np.random.default_rng(comm.size)  # The same on every rank.
    pattern = random.integers(-128, 128, PATTERN_BYTES, np.int8)

    def message(sender, receiver, length):
        return pattern[1000 * sender + 100 * receiver :][:length]

    def allocate_copy(array):
        copy = (comm.empty if random.random(comm.size)[me] < 0.4 else np.empty)(len(array), np.int8)
        copy[...] = array
        return copy

    def check(collective, expected, x, *args):
        assert np.array_equal(collective(allocate_copy(x), *args, out=allocate_copy(~expected)), expected)

    with aiv.mock.forbid_peer_reads() if me in ranks_without_peer_reads else contextlib.nullcontext():
        for _ in range(30):
            sizes = random.choice(SIZES, (comm.size, comm.size))
            sent = np.concatenate([message(me, peer, sizes[me, peer]) for peer in ranks])
            expected = np.concatenate([message(peer, me, sizes[peer, me]) for peer in ranks])
            check(comm.all_to_all_v, expected, sent, sizes[me], sizes[:, me])

            counts = sizes[0]
            shares = [message(peer, 0, counts[peer]) for peer in ranks]
            check(comm.all_gather_v, np.concatenate(shares), shares[me], counts)
            total = sum(message(peer, me, counts[me]) for peer in ranks)
            sent = np.concatenate([message(me, peer, counts[peer]) for peer in ranks])
            check(comm.reduce_scatter_v, total, sent, counts)

            copies = [message(peer, 0, counts[0]) for peer in ranks]
            check(comm.all_reduce, sum(copies), copies[me])
            assert np.array_equal(comm.broadcast(allocate_copy(copies[me]), 1), copies[1])


@pytest.mark.parametrize(("size", "ranks_without_peer_reads"), [(2, ()), (2, (0, 1)), (3, (1,))])
def test_any_two_protocols_work_together(size, ranks_without_peer_reads):
    aiv.spawn(mix_protocols, size, ranks_without_peer_reads, timeout=60)
