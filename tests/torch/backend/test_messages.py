"""Point-to-point messages."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import pyhccl_aiv as aiv
from tests.support.torch_ranks import run_torch_ranks
from tests.support.waiting import wait_until
from tests.torch.backend.references import assert_equal, create_input


def test_messages_arrive_by_source_and_tag():
    def body(rank, size):
        following, preceding = (rank + 1) % size, (rank - 1) % size
        for dtype, length in [(torch.float32, 5), (torch.int16, 300_000), (torch.bool, 0)]:
            out = torch.zeros(length, 2, dtype=dtype)
            ring = [
                dist.P2POp(dist.isend, create_input(rank, length, 2, dtype=dtype)[:, 0], following),
                dist.P2POp(dist.irecv, out[:, 1], preceding),
            ]
            assert [work.wait() for work in dist.batch_isend_irecv(ring)] == [True, True]
            assert_equal(out[:, 1], create_input(preceding, length, 2, dtype=dtype)[:, 0])
            assert not out[:, 0].any()

        sends = [dist.isend(torch.tensor([tag]), following, tag=tag) for tag in (1, 2)]
        receives = [dist.irecv(out := torch.tensor([0]), preceding, tag=2)]
        wait_until(receives[0].is_completed)
        assert out.item() == 2
        assert dist.irecv(out, preceding, tag=1).get_future().wait()[0].item() == 1
        assert all(work.wait() for work in sends)

        if rank:
            dist.send(torch.tensor([10 * rank]), 0)
        else:
            assert {(dist.recv(out), out.item()) for _ in range(2)} == {(1, 10), (2, 20)}

        outs = torch.full([40, 1], -1)
        if rank == 0:
            works = [dist.irecv(out, tag=3) for out in outs]
        dist.barrier()
        if rank == 1:
            for work in [dist.isend(torch.tensor([index]), 0, tag=3) for index in range(40)]:
                work.wait()
        if rank == 0:
            assert all(work.wait() for work in works)
            assert outs.flatten().tolist() == list(range(40))

    run_torch_ranks(body, "aab")


def test_message_of_another_dtype_or_length_raises_on_both_ranks():
    def body(rank, size):
        for buffer in (torch.zeros(3), torch.zeros(5), torch.zeros(4, dtype=torch.int32)):
            group = dist.new_group()
            if rank:
                with pytest.raises(aiv.MismatchError, match=r"rank 0 sent 4 elements of torch\.float32"):
                    dist.recv(buffer, 0, group)
                assert not buffer.any()
            else:
                with pytest.raises(aiv.PeerLostError):
                    dist.send(torch.ones(4), 1, group)

        group = dist.new_group(timeout=timedelta(seconds=0.2))
        if rank:
            with pytest.raises(aiv.CollectiveTimeout, match="recv from rank 0"):
                dist.recv(buffer, 0, group)
        with pytest.raises(ValueError, match="invalid peer rank"):
            dist.group.WORLD.send([buffer], rank, 0)
        dist.barrier()

    run_torch_ranks(body)
