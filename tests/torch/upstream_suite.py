"""PyTorch's own tests of a backend, from its wheel. `make test-pytorch` runs them.

Many need CUDA and are skipped, so a run of the whole suite fails unless enough have passed. Arguments are
those of `unittest`, such as `-k all_reduce`.
"""

import importlib
import logging
import multiprocessing
import os
import sys
import unittest
from unittest import mock

import torch
from torch.testing._internal.common_distributed import TEST_SKIPS

import pyhccl_aiv.torch  # noqa: F401

MIN_PASSED_COUNT = 125

os.environ |= {"WORLD_SIZE": "4", "GLOO_SOCKET_IFNAME": "lo", "TORCH_FR_DUMP_ON_TIMEOUT": "0"}
torch.set_num_threads(1)
logging.disable(logging.INFO)

# The suite selects its tests by the backend's name as it is imported. We take Gloo's, and MPI's all_to_all.
os.environ["BACKEND"] = "mpi"
suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")
mpi_tests = suite.DistributedTest._DistTestBase
os.environ["BACKEND"] = "gloo"
importlib.reload(suite)
suite.BACKEND = "aiv"
os.environ["BACKEND"] = "mpi"  # From here on it only lets the tests of subgroups run on fewer than 8 ranks.


class AivTest(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)  # Spawning takes seconds.

    def _test_accumulate_gradients_no_sync(self, *arguments, **options):
        with mock.patch.object(suite, "BACKEND", "gloo"):  # Otherwise it builds its model on a GPU.
            super()._test_accumulate_gradients_no_sync(*arguments, **options)

    @unittest.skip('DDP logs the name of every third-party backend as "custom"')
    def test_ddp_logging_data_cpu(self):
        super().test_ddp_logging_data_cpu()


for name in unittest.defaultTestLoader.getTestCaseNames(AivTest):
    if "all_to_all" in name:
        setattr(AivTest, name, getattr(mpi_tests, name))
    # The import under Gloo's name has marked the tests of subgroups as needing 8 ranks.
    test = getattr(AivTest, name)
    if getattr(test, "_skipped_reason", None) == TEST_SKIPS["small_worldsize"].message:
        del test._skipped_reason

if __name__ == "__main__":
    program = unittest.main(exit=False)
    result = program.result
    passed_count = result.testsRun - len(result.skipped) - len(result.failures) - len(result.errors)
    is_whole_suite = not (program.testNamePatterns or program.testNames)
    min_count = MIN_PASSED_COUNT if is_whole_suite else 1
    print(f"{passed_count} tests passed, and at least {min_count} must")
    sys.exit(not result.wasSuccessful() or passed_count < min_count)
