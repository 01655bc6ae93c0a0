"""The expert-parallel implementation "aiv", as transformers loads it, against the unsharded model."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from pyhccl_aiv import moe
from pyhccl_aiv.torch import register_ep_implementation
from tests.support.torch_ranks import run_torch_ranks
from tests.torch.experts.models import gather_tensor
from tests.torch.experts.transformers_models import TRANSFORMERS_MODULES, create_model


def assert_matches_unsharded_model(directory, tp_size, **options):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    batch_count = dist.get_world_size() // tp_size
    config = DistributedConfig(tp_size=tp_size, fsdp_size=batch_count, ep_implementation="aiv", **options)
    model = AutoModelForCausalLM.from_pretrained(directory, distributed_config=config).train()
    reference = AutoModelForCausalLM.from_pretrained(directory).train()
    batches = torch.randint(32, (batch_count, 1, 7), generator=torch.Generator().manual_seed(0))
    index = dist.get_rank() // tp_size
    output, expected = (
        model(batches[index], labels=batches[index]),
        reference(batches[:, 0], labels=batches[:, 0]),
    )
    assert_close(output.logits[0], expected.logits[index])
    output.loss.backward()
    expected.loss.backward()
    for name, parameter in reference.named_parameters():
        assert_close(gather_tensor(model.get_parameter(name).grad), parameter.grad, msg=name)

    # All tokens select the experts of one rank, so that the others receive no rows.
    experts, dense = model.model.layers[0].mlp.experts, reference.model.layers[0].mlp.experts
    x = torch.randn(3, 16, generator=torch.Generator().manual_seed(index), requires_grad=True)
    routing = torch.zeros(3, 1, dtype=torch.int64), torch.full((3, 1), 0.5)
    actual, expected = experts(x, *routing), dense(x, *routing)
    assert_close(actual, expected)
    assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (actual, expected)))


@pytest.mark.parametrize("backend", ["aiv", "gloo"])
def test_qwen3_moe_matches_unsharded_model(backend, tmp_path):
    def body(rank, size):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        create_model("Qwen3Moe").save_pretrained(tmp_path)
        dist.barrier()
        register_ep_implementation()
        combine, calls = moe.TokenDispatcher.combine, []
        moe.TokenDispatcher.combine = lambda *arguments: calls.append(1) or combine(*arguments)
        assert_matches_unsharded_model(tmp_path, tp_size=1, ep_size=2)
        assert_matches_unsharded_model(tmp_path, tp_size=2, ep_size=2)
        assert len(calls) == 2 * 3

    run_torch_ranks(body, backend=backend, preload=TRANSFORMERS_MODULES)
