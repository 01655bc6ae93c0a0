import json
import subprocess
import sys

PREAMBLE = """
import os, signal, time
import numpy as np
import pyhccl_aiv as aiv
from pyhccl_aiv._core import trace
comm = aiv.init()
x = comm.empty(4, np.float32)
x[:] = 1
"""


def trace_script(run_cli, tmp_path, script, status=0):
    (tmp_path / "script.py").write_text(PREAMBLE + script)
    run_cli("run -n 2 --trace trace.json script.py", status)
    events = json.loads((tmp_path / "trace.json").read_text())
    pids = {event["args"]["name"]: event["pid"] for event in events if event["name"] == "process_name"}
    return [[e for e in events if e["pid"] == pids[f"rank {rank}"] and e["ph"] != "M"] for rank in range(2)]


def test_trace_has_calls_launches_and_spans_of_every_rank(run_cli, tmp_path):
    script = r"""
seen = []
aiv.launcher.set_profiler(seen.append)
assert aiv.all_reduce(x)[0] == 2 and len(seen) == 1
comm.all_gather(x, async_op=True).wait()
with comm.capture() as graph:
    comm.broadcast(x)
graph.replay()
now = time.monotonic_ns()
trace.active.span('"]\n', "moe", now - 1500, now, task=7)
"""
    for events in trace_script(run_cli, tmp_path, script):
        calls = ["all_reduce", "all_gather", "wait", "broadcast", "replay"]
        assert [(e["ph"], e["name"]) for e in events if e["cat"] == "call"] == [
            (phase, name) for name in calls for phase in "BE"
        ]
        assert [e["name"] for e in events if e["cat"] == "launch"] == [
            f"aiv_{op}_float" for op in ("all_reduce", "all_gather", "broadcast")
        ]
        begin, launch, end = events[:3]
        assert 0 < begin["ts"] <= launch["ts"] <= launch["ts"] + launch["dur"] <= end["ts"]
        assert (launch["args"]["communicator"], launch["args"]["tag"]) == ("world", 1)
        assert launch["args"]["bytes"] == 16
        assert (events[-1]["name"], events[-1]["dur"], events[-1]["args"]) == ('"]\n', 1.5, {"task": 7})


def test_call_events_have_bytes_and_counts(run_cli, tmp_path):
    script = "comm.all_to_all_v(np.ones((8, 10), np.float32), [3, 5])\n"
    for rank, events in enumerate(trace_script(run_cli, tmp_path, script)):
        fields, count = events[-1]["args"], [3, 5][rank]
        assert (fields["input_bytes"], fields["output_bytes"], fields["dtype"]) == (
            320,
            80 * count,
            "float32",
        )
        assert (fields["send_counts"], fields["recv_counts"]) == ([3, 5], [count, count])


def test_failed_job_leaves_trace(run_cli, tmp_path):
    script = """
if comm.rank == 1:
    aiv.launcher.set_profiler(lambda event: os.kill(os.getpid(), signal.SIGKILL))
comm.all_reduce(x)
comm.barrier()  # The mock's worker may complete the all_reduce before rank 1 dies.
"""
    survivor, killed = trace_script(run_cli, tmp_path, script, status=128 + 9)
    assert [(event["ph"], event["cat"]) for event in killed] == [("B", "call"), ("X", "launch")]
    assert survivor[-1]["args"]["error"].startswith("PeerLostError")


def test_invalid_trace_path_is_rejected_before_job_starts(run_cli, tmp_path):
    (script := tmp_path / "script.py").write_text("print('ran')")
    result = run_cli("run -n 1 --trace nowhere/trace.json script.py", status=1)
    assert "nowhere/trace.json" in result.stderr and not result.stdout
    assert "would overwrite" in run_cli("run -n 1 --trace script.py script.py", status=2).stderr
    assert script.read_text() == "print('ran')"


def test_commands_start_without_slow_imports():
    code = """
import sys
from pyhccl_aiv._cli import main
for command in ("run", "doctor", "bench"):
    main([command, "--help"], standalone_mode=False)
assert not {"numpy", "matplotlib", "rich", "torch", "elftools"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
