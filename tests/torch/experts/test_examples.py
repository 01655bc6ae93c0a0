import re

import numpy as np

from tests.support import REPOSITORY_ROOT

EXAMPLES = REPOSITORY_ROOT / "examples"


def test_transformers_example_trains_like_unsharded_model(run_command):
    output = run_command("pyhccl-aiv", "run", "-n", 2, EXAMPLES / "moe_transformers.py").stdout
    sharded, unsharded = np.array(re.findall(r"loss (\S+) on 2 ranks, (\S+) on one", output), float).T
    np.testing.assert_allclose(sharded, unsharded, rtol=0, atol=1e-4)
    assert len(sharded) == 8 and sharded[-1] < sharded[0] - 1


def test_fsdp_example_resumes_on_fewer_ranks_with_same_losses(run_command):
    def run_example(size, *options):
        output = run_command(
            "pyhccl-aiv", "run", "-n", size, EXAMPLES / "moe_fsdp.py", "checkpoint", *options
        )
        return np.array(re.findall(rf"loss (\S+) on {size} ranks", output.stdout), float)

    losses = run_example(4)
    assert len(losses) == 8 and losses[-1] < losses[0] - 1
    np.testing.assert_allclose(run_example(2, "--resume"), losses[4:], rtol=0, atol=1e-4)
