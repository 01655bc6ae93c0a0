"""Checks of `TokenDispatcher` on tensors, which run on each rank for any group and device."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16, float8_e4m3fn
from torch.autograd import forward_ad

from pyhccl_aiv import moe
from tests.moe.dispatch_reference import DispatchCase, assert_identical


def to_tensor(array, device):
    bits = torch.tensor(array.view(f"int{8 * array.itemsize}"))
    return bits.view(getattr(torch, str(array.dtype))).to(device)


def to_array(tensor):
    bits = tensor.detach().cpu().view(getattr(torch, f"int{8 * tensor.element_size()}"))
    return bits.numpy().view(str(tensor.dtype).removeprefix("torch."))


def run_checks(group, rank, size, device):
    tokens = [9, 0, 400][-size:]
    check_results(group, rank, device, tokens)
    for options in [{}, {"alignment": 4, "routing": "masked"}, {"layout": "flat"}, {"async_op": True}]:
        check_gradients(group, rank, device, [6, 0, 11][-size:], **options)
    check_partial_gradients(group, rank, size, device)
    check_errors(group, rank, size, device)


def check_results(group, rank, device, tokens):
    for options, output_type in [
        ({"dtype": bfloat16, "weight_dtype": bfloat16, "alignment": 8}, bfloat16),
        ({"dtype": float8_e4m3fn, "scale_shape": (2,), "routing": "masked"}, np.float16),
        ({"dtype": np.int8, "layout": "flat", "routing": "skewed"}, np.float32),
        ({"routing": "all_masked"}, np.float64),
        ({"width": 0}, np.float32),
    ]:
        case = DispatchCase(tokens, **options)
        dispatcher = moe.TokenDispatcher(group, case.num_experts)
        *inputs, scales = (to_tensor(each, device) for each in (*case.get_inputs(rank), case.scales[rank]))
        received = dispatcher.dispatch(*inputs, scales=scales, **case.options)
        case.assert_dispatch(received, rank, to_array)
        for tensor in (received.tokens, received.tokens_per_expert, received.weights, received.scales):
            assert tensor.device == scales.device
        again = dispatcher.dispatch(inputs[0], handle=received.handle, async_op=True)
        case.assert_dispatch(again.wait(), rank, to_array)

        outputs = case.create_expert_outputs(19, output_type)
        rows, expected = to_tensor(outputs[rank], device), case.compute_combine(outputs, rank)
        y = dispatcher.combine(rows, received.handle)
        assert y.device == rows.device
        assert_identical(to_array(y), expected)
        for out in (y.new_zeros(y.shape), y.new_zeros(y.shape[::-1]).T):
            version = out._version
            assert dispatcher.combine(rows, received.handle, out=out) is out
            assert out._version > version
            assert_identical(to_array(out.contiguous()), expected)


def check_gradients(group, rank, device, tokens, *, wrap=lambda block: block, async_op=False, **options):
    """Expert g computes `tanh(x * scale) * factors[g]`."""
    case = DispatchCase(tokens, width=5, dtype=np.float64, weight_dtype=np.float64, **options)
    dispatcher = moe.TokenDispatcher(group, case.num_experts)
    local, own_tokens = dispatcher.local_experts, slice(sum(tokens[:rank]), sum(tokens[: rank + 1]))
    x, ids, weights, scales = (
        torch.tensor(np.concatenate(arrays)) for arrays in (case.x, case.ids, case.weights, case.scales)
    )
    factors = torch.linspace(-1, 2, case.num_experts * 5, dtype=torch.float64).view(-1, 5)
    leaves = x, weights, scales, factors = [
        each.double().requires_grad_() for each in (x / 20, weights, scales, factors)
    ]
    expected = ((weights * (ids >= 0))[..., None] * factors[ids]).sum(1) * (x * scales[:, None]).tanh()
    expected.sin().sum().backward()
    local_ids = ids[own_tokens].to(device)

    def run_block(x, weights, scales, factors):
        received = dispatcher.dispatch(
            x, local_ids, weights, scales=scales, async_op=async_op, **case.options
        )
        if async_op:
            with torch.no_grad():
                received = received.wait()
        rows = (received.tokens * received.scales[:, None]).tanh()
        if case.layout == "flat":
            rows = rows * (received.weights[..., None] * factors[received.expert_ids]).sum(1)
        else:
            rows = rows * factors.repeat_interleave(received.tokens_per_expert, dim=0)
        y = dispatcher.combine(rows, received.handle, async_op=async_op)
        return y.wait() if async_op else y

    parts = [own_tokens] * 3 + [slice(local.start, local.stop)]
    inputs = [
        leaf.detach()[part].to(device).requires_grad_() for leaf, part in zip(leaves, parts, strict=True)
    ]
    y = wrap(run_block)(*inputs)
    y.sin().sum().backward()
    torch.testing.assert_close(y.detach().cpu(), expected.detach()[own_tokens])
    for tensor, leaf, part in zip(inputs, leaves, parts, strict=True):
        torch.testing.assert_close(tensor.grad.cpu(), leaf.grad[part])


def check_large_gradients(group):
    """The received rows exceed the size from which they are written past the caches."""
    dispatcher = moe.TokenDispatcher(group, 8 * group.size())
    x, dy = torch.randint(-4, 5, (2, 700, 1027)).float()
    ids, weights = torch.rand(700, dispatcher.num_experts).topk(8).indices, torch.full((700, 8), 0.25)
    received = dispatcher.dispatch(x.requires_grad_(), ids, weights.requires_grad_())
    assert received.tokens.nbytes > 16 << 20
    dispatcher.combine(received.tokens, received.handle).backward(dy)
    assert torch.equal(x.grad, 2 * dy)
    assert torch.equal(weights.grad, (x * dy).sum(1, keepdim=True).expand(-1, 8))


def check_partial_gradients(group, rank, size, device):
    """Every token goes to the next rank, whose own weights need no gradient."""
    dispatcher = moe.TokenDispatcher(group, size)
    ids = torch.full((2, 1), (rank + 1) % size)
    x = torch.full((2, 4), 3, dtype=torch.bfloat16).to(device).requires_grad_(rank != 0)
    weights = torch.full((2, 1), 0.5).to(device).requires_grad_(rank == 0)
    received = dispatcher.dispatch(x, ids, weights)
    dispatcher.combine(received.tokens.mul_(2), received.handle).sum().backward()
    leaf, expected = (weights, 24) if rank == 0 else (x, 1)
    assert leaf.grad.cpu().unique().tolist() == [expected]

    weights = weights.detach().requires_grad_()
    received = dispatcher.dispatch(x.detach().to(torch.int8), ids, weights)
    dispatcher.combine(received.tokens.float(), received.handle).sum().backward()
    assert weights.grad.cpu().tolist() == [[12], [12]]

    x = x.detach().requires_grad_()
    received = dispatcher.dispatch(x.to(torch.float8_e4m3fn), ids)
    dispatcher.combine(received.tokens.float() * 2, received.handle).sum().backward()
    assert x.grad.cpu().unique().tolist() == [2]
    with torch.no_grad():
        assert not dispatcher.dispatch(x, ids, weights).tokens.requires_grad


def check_errors(group, rank, size, device):
    dispatcher, last = moe.TokenDispatcher(group, size), size - 1
    x, ids = torch.ones(2, 4).to(device).requires_grad_(), torch.zeros(2, 1, dtype=torch.int64)
    with pytest.raises(ValueError, match=f"rank {last}.*token 0 names expert 99"):
        dispatcher.dispatch(x, ids + 99 * (rank == last))
    with pytest.raises(ValueError, match=f"width=4.*rank {last}.*width=3"):
        dispatcher.dispatch(x[:, rank == last :], ids)
    received = dispatcher.dispatch(x, ids)
    with pytest.raises(ValueError, match="out is not supported when a gradient is required"):
        dispatcher.combine(received.tokens, received.handle, out=x.detach())
    y = dispatcher.combine(received.tokens, received.handle)
    assert y.tolist() == x.tolist()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(y.sum(), x, create_graph=True)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        dispatcher.dispatch(forward_ad.make_dual(x.detach(), x.detach()), ids)
