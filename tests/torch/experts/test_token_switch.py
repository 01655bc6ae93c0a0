"""`TokenSwitchAIV` against the contract in the docstring of PyTorch's `TokenSwitch`."""

import pytest
import torch
from torch.distributed._token_switch import TokenSwitch
from torch.testing import assert_close

from pyhccl_aiv.torch import TokenSwitchAIV
from tests.support.torch_ranks import run_torch_ranks

LOCAL_COUNT, TOP_K, HIDDEN_SIZE, TOKEN_COUNTS = 3, 4, 5, (7, 0, 4)
EXPERT_COUNT = LOCAL_COUNT * len(TOKEN_COUNTS)


def create_inputs(rank, seed=0):
    generator = torch.Generator().manual_seed(10 * seed + rank)
    weights, expert_ids = torch.rand(TOKEN_COUNTS[rank], EXPERT_COUNT, generator=generator).topk(TOP_K)
    return torch.randn(len(weights), HIDDEN_SIZE, generator=generator), expert_ids, weights


def concatenate_inputs(seed=0):
    return map(torch.cat, zip(*(create_inputs(rank, seed) for rank in range(len(TOKEN_COUNTS))), strict=True))


def assert_flat_contract(switch, rank):
    tokens, expert_ids, weights = create_inputs(rank)
    counts = torch.empty(LOCAL_COUNT, dtype=torch.int32)
    routing = switch.create_routing(expert_ids.int(), counts, layout="flat")
    rows, row_weights, row_ids = switch.dispatch(routing, tokens, weights, switch.max_recv_tokens_per_rank)

    all_tokens, all_ids, all_weights = concatenate_inputs()
    is_local = all_ids // LOCAL_COUNT == rank
    is_received = is_local.any(1)
    count = int(is_received.sum())
    assert len(rows) == switch.max_recv_tokens_per_rank and torch.equal(rows[:count], all_tokens[is_received])
    assert torch.equal(row_ids[:count], torch.where(is_local, all_ids % LOCAL_COUNT, -1)[is_received])
    assert torch.equal(row_weights[:count], (all_weights * is_local)[is_received])
    assert counts.tolist() == all_ids.flatten().bincount(minlength=EXPERT_COUNT).chunk(3)[rank].tolist()

    # Another dispatch fills the same slots, and rows past the received ones do not reach the sum.
    out = torch.full_like(rows, torch.nan), torch.empty_like(row_weights), torch.empty_like(row_ids)
    assert switch.dispatch(routing, 2 * tokens, weights, out=out) is out
    assert torch.equal(out[0][:count], 2 * rows[:count])
    rank_counts = torch.tensor([len(set(ids.tolist())) for ids in expert_ids // LOCAL_COUNT])
    combined = switch.combine(routing, out[0], out=torch.full_like(tokens, torch.nan))
    assert_close(combined, 2 * tokens * rank_counts[:, None])

    with pytest.raises(ValueError, match=f"receives {count} rows, but an output has only 1"):
        switch.dispatch(routing, tokens, weights, 1)


def assert_interleaved_passes_match_reference(switch, rank):
    """Expert g multiplies by g + 1. Both layouts are dispatched before either is combined."""
    passes = []
    for seed, layout in enumerate(["flat", "expert_major"]):
        tokens, expert_ids, weights = create_inputs(rank, seed)
        counts = torch.empty(LOCAL_COUNT, dtype=torch.int32)
        routing = switch.create_routing(expert_ids, counts, layout=layout)
        capacity = switch.max_expert_major_slots_per_rank if seed else switch.max_recv_tokens_per_rank
        rows, row_weights, row_ids = switch.dispatch(
            routing, tokens.requires_grad_(), weights.requires_grad_(), capacity
        )
        if layout == "flat":
            factors = (row_weights * (LOCAL_COUNT * rank + row_ids + 1)).sum(1)
        else:
            assert row_ids is None and row_weights.shape == (capacity,)
            local_ids = torch.repeat_interleave(counts)
            rows, factors = (
                rows[: len(local_ids)],
                row_weights[: len(local_ids)] * (LOCAL_COUNT * rank + local_ids + 1),
            )
        passes.append((routing, rows * factors[:, None], tokens, expert_ids, weights))
    for routing, outputs, tokens, expert_ids, weights in reversed(passes):
        actual = switch.combine(routing, outputs)
        expected = tokens * (weights * (expert_ids + 1)).sum(1, keepdim=True)
        assert_close(actual, expected)
        assert_close(*(torch.autograd.grad(y.square().sum(), [tokens, weights]) for y in (actual, expected)))


@pytest.mark.parametrize("backend", ["aiv", "gloo"])
def test_token_switch_satisfies_contract(backend):
    def body(rank, size):
        switch = TokenSwitchAIV(None, EXPERT_COUNT, sum(TOKEN_COUNTS) + 2)
        assert isinstance(switch, TokenSwitch) and switch.max_expert_major_slots_per_rank == 13 * LOCAL_COUNT
        assert TokenSwitchAIV(None, EXPERT_COUNT, 13, max_top_k=2).max_expert_major_slots_per_rank == 26
        with pytest.raises(ValueError, match="layout must be"):
            switch.create_routing(create_inputs(rank)[1], layout="rank_major")
        assert_flat_contract(switch, rank)
        assert_interleaved_passes_match_reference(switch, rank)

    run_torch_ranks(body, "aaa", backend=backend)
