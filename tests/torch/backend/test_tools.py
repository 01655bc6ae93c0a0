"""PyTorch's compiler, profiler, flight recorder and debug checks, and the private names behind them."""

import pickle
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._C._distributed_c10d import WorkResult, _dump_fr_trace
from torch._dynamo import convert_frame

import pyhccl_aiv as aiv
from pyhccl_aiv.torch._compat import c10d
from tests.support.torch_ranks import run_torch_ranks
from tests.support.waiting import wait_until
from tests.torch.backend.references import assert_equal, create_input


def call_collectives(x):
    group = dist.group.WORLD
    x = 2 * x
    dist.all_reduce(x)
    y = x + dist.get_rank()
    dist.broadcast(y, 1)
    gathered = x.new_empty(dist.get_world_size() * len(x))
    dist.all_gather_single(gathered, y * dist.get_rank())
    return functional.reduce_scatter_single(gathered, "max", 0, group) + functional.all_reduce(
        y, "sum", group
    )


def call_asynchronously(x):
    x = x + 1
    dist.all_reduce(x, async_op=True).wait()
    return 2 * x


@pytest.mark.unsanitized
def test_compiled_collectives_match_eager_ones(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")

    def body(rank, size):
        x = create_input(rank, 4)
        for function in (call_collectives, call_asynchronously):
            assert_equal(torch.compile(function, backend="aot_eager")(x), function(x))
        traced_files = [code().co_filename for code in convert_frame.input_codes.seen if code()]
        assert traced_files and not [name for name in traced_files if "/pyhccl_aiv/" in name]
        torch.compiler.reset()

        def reduce_twice(x):
            x = 2 * x
            dist.all_reduce(x)
            return functional.all_reduce(x + 1, "max", dist.group.WORLD) + 1

        options = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}  # Each takes seconds.
        assert_equal(torch.compile(reduce_twice, fullgraph=True, options=options)(x), reduce_twice(x))

    run_torch_ranks(body)


def test_profiler_records_collectives():
    def body(rank, size):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            dist.all_reduce(torch.ones(4))
            dist.broadcast(torch.ones(4), 0, async_op=True).wait()
        assert {"c10d::allreduce_", "c10d::broadcast_"} <= {event.name for event in profile.events()}

    run_torch_ranks(body)


def test_flight_recorder_shows_each_call_and_is_dumped_on_a_failure(tmp_path, monkeypatch, run_command):
    monkeypatch.setenv("TORCH_FR_DUMP_ON_TIMEOUT", "1")
    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", str(tmp_path / "trace_"))

    def body(rank, size):
        def get_states():
            entries = pickle.loads(_dump_fr_trace(backend="aiv"))["entries"]
            return [(entry["profiling_name"], entry["state"]) for entry in entries]

        dist.all_reduce(torch.ones(4))
        dist.broadcast(torch.ones(4), 0, async_op=True)
        wait_until(lambda: get_states() == [("aiv:all_reduce", "completed"), ("aiv:broadcast", "completed")])
        start = time.monotonic()
        with pytest.raises(aiv.MismatchError):
            dist.all_reduce(torch.ones(4 + rank))
        assert time.monotonic() - start < 14  # A dump that needs the GIL waits out PyTorch's 15 s.
        assert get_states()[-1] == ("aiv:all_reduce", "scheduled")

    run_torch_ranks(body)
    report = run_command(Path(sys.executable).with_name("torchfrtrace"), tmp_path, "--prefix", "trace_")
    assert "SIZE_OR_SYNTAX_MISMATCH" in report.stdout + report.stderr


def test_debug_wrapper_keeps_the_communicator_reachable():
    def body(rank, size):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        group = dist.new_group()
        dist.all_reduce(x := torch.ones(2), group=group)
        dist.barrier(group)
        assert x.tolist() == [size] * 2
        assert group.communicator.history()[0].operation == "all_reduce"
        assert group._get_sequence_number_for_group() == 2

    run_torch_ranks(body)


def test_private_names_behave_as_the_backend_assumes():
    results = [WorkResult.SUCCESS, WorkResult.TIMEOUT, WorkResult.COMM_ERROR]
    assert [result.value for result in results] == [
        c10d.RESULT_SUCCESS,
        c10d.RESULT_TIMEOUT,
        c10d.RESULT_COMMUNICATION_ERROR,
    ]
    work = c10d.create_completed_work()
    assert work.wait() and work.get_future_result().wait() == c10d.RESULT_SUCCESS
    options = c10d.create_backend_options("aiv", "name", [1, 2], timedelta(seconds=3))
    assert c10d.get_timeout(options) == timedelta(seconds=3)
    c10d.set_timeout(options, timedelta(seconds=4))
    assert c10d.get_timeout(options) == timedelta(seconds=4)
    assert c10d.get_backend(dist.ProcessGroup(dist.HashStore(), 0, 1), torch.device("cpu")) is None
