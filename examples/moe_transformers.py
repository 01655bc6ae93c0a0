"""Shards the experts of a small Mixtral over the ranks, and trains it beside the unsharded model.

Run it with `pyhccl-aiv run -n 2 examples/moe_transformers.py`. It needs PyTorch and transformers.
"""

import copy

import torch
from transformers import MixtralConfig, MixtralForCausalLM

import pyhccl_aiv as aiv
from pyhccl_aiv.torch import MoEExperts

STEP_COUNT = 8

comm = aiv.init()
torch.manual_seed(0)  # Every rank starts from the same model and data.
config = MixtralConfig(
    vocab_size=128,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_local_experts=8,
    num_experts_per_tok=2,
    initializer_range=0.1,
)
reference = MixtralForCausalLM(config)
batch = torch.randint(config.vocab_size, (2 * comm.size, 24))
local_batch = batch.chunk(comm.size)[comm.rank]

model = copy.deepcopy(reference)
for layer in model.model.layers:
    experts = layer.mlp.experts
    layer.mlp.experts = MoEExperts.from_weights(experts.gate_up_proj.mT, experts.down_proj.mT, comm)
replicated = [parameter for name, parameter in model.named_parameters() if ".experts." not in name]

with torch.no_grad():
    logits, expected = model(local_batch).logits, reference(local_batch).logits
torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)
if comm.rank == 0:
    print(f"The logits differ by at most {(logits - expected).abs().max():.1e}.")

optimizer = torch.optim.SGD([*reference.parameters(), *model.parameters()], lr=0.3)
for step in range(STEP_COUNT):
    optimizer.zero_grad()
    reference_loss = reference(batch, labels=batch).loss
    reference_loss.backward()

    local_loss = model(local_batch, labels=local_batch).loss / comm.size
    local_loss.backward()
    for parameter in replicated:  # The experts' gradients already cover the tokens of all ranks.
        comm.all_reduce(parameter.grad, out=parameter.grad)
    optimizer.step()

    total_loss = comm.all_reduce(local_loss.detach())
    torch.testing.assert_close(total_loss, reference_loss, rtol=0, atol=1e-4)
    if comm.rank == 0:
        print(
            f"step {step}: loss {total_loss:.5f} on {comm.size} ranks, {reference_loss.detach():.5f} on one"
        )
