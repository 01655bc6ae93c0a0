"""Sends each token to the ranks of its two experts, and brings the weighted results back.

Run it with `pyhccl-aiv run -n 4 examples/moe_dispatch.py`.
"""

import numpy as np
from ml_dtypes import bfloat16

import pyhccl_aiv as aiv
from pyhccl_aiv import moe

HIDDEN_SIZE, EXPERTS_PER_RANK = 256, 2

comm = aiv.init()
dispatcher = moe.TokenDispatcher(comm, EXPERTS_PER_RANK * comm.size)
random = np.random.default_rng(comm.rank)

# Rank 1 has no tokens, and the router prefers the experts with low ids.
token_count = 0 if comm.rank == 1 else 100 + 50 * comm.rank
x = random.standard_normal((token_count, HIDDEN_SIZE)).astype(bfloat16)
scores = random.standard_normal((token_count, dispatcher.num_experts)) - 0.3 * np.arange(
    dispatcher.num_experts
)
expert_ids = (-scores).argsort()[:, :2]
weights = np.tile(np.float32([0.75, 0.25]), (token_count, 1))

received = dispatcher.dispatch(x, expert_ids, weights)
# The rows are grouped by local expert. Here expert g multiplies its rows by g + 2.
row_experts = np.repeat(dispatcher.local_experts, received.tokens_per_expert)
expert_output = (received.tokens * (row_experts[:, None] + 2)).astype(bfloat16)
y = dispatcher.combine(expert_output, received.handle)
kernel = comm.history()[-1].kernel

expected = x * (weights * (expert_ids + 2)).sum(axis=1, keepdims=True)
if not np.allclose(y.astype(np.float32), expected, rtol=0.02, atol=0):
    raise SystemExit(f"rank {comm.rank}: the tokens came back wrong")

counts = aiv.all_gather(np.array([[token_count, *received.tokens_per_expert]]))
if comm.rank == 0:
    for rank, (sent, *rows) in enumerate(counts.tolist()):
        print(f"rank {rank} dispatched {sent:3} tokens, and its experts received {rows} rows")
    total = counts[:, 0].sum()
    print(f"All {total} bf16 tokens came back right, through {kernel} on the {comm.runtime} runtime.")
