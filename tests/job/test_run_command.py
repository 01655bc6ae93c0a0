import fcntl
import os
import pty
import signal
import sys
import termios

import pytest

from pyhccl_aiv._job.preloading import find_leading_imports
from tests.support import REPOSITORY_ROOT
from tests.support.waiting import has_exited, wait_until

RUN = ("pyhccl-aiv", "run")


def test_script_runs_as_under_python(write_program, run_command, tmp_path):
    (tmp_path / "app").mkdir()
    write_program("VALUE = 7", "app/sibling.py")
    path = write_program(
        """
        import atexit, sibling, threading
        comm = aiv.init()
        comm.barrier()
        print(comm.rank, comm.size, __name__, sys.argv[1:], sibling.VALUE, repr(sys.stdin.read()))
        unclosed = open(f"out{comm.rank}", "w")
        unclosed.write("script ")
        threading.Timer(0.05, unclosed.write, ["thread "]).start()
        atexit.register(unclosed.write, "atexit")
        """,
        "app/my script.py",
    )
    result = run_command(*RUN, "-n", 2, path, "-n", "5", "--help", input="typed")
    assert (result.returncode, result.stderr) == (0, "")
    assert sorted(result.stdout.splitlines()) == [
        "0 2 __main__ ['-n', '5', '--help'] 7 'typed'",
        "1 2 __main__ ['-n', '5', '--help'] 7 ''",
    ]
    assert [(tmp_path / f"out{rank}").read_text() for rank in range(2)] == ["script thread atexit"] * 2


def test_communicator_on_cann_closes_before_exit_handler_of_torch_npu(write_program, run_command, tmp_path):
    (tmp_path / "torch_npu.py").write_text(
        "import atexit\n"
        "communicators = []\n"
        "atexit.register(lambda: print([comm.closed for comm in communicators]))\n"
    )
    path = write_program(
        """
        import os
        os.environ["ASCEND_HOME_PATH"] = str(aiv.mock.home())
        comm = aiv.init(runtime="cann")
        import torch_npu
        torch_npu.communicators.append(comm)
        """
    )
    result = run_command(*RUN, "-n", 2, path)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[True]\n" * 2, "")


@pytest.mark.parametrize("program", ["app/__main__.py", "app", "-m app"])
def test_main_module_is_available_to_exit_handlers(write_program, run_command, tmp_path, program):
    (tmp_path / "app").mkdir()
    write_program(
        """
        import atexit, pickle
        class Checkpoint: pass
        atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Checkpoint()))), sys.argv[1:]))
        sys.exit()
        """,
        "app/__main__.py",
    )
    result = run_command(*RUN, "-np", 1, *program.split(), "-x")
    assert (result.stdout, result.stderr) == ("<class '__main__.Checkpoint'> ['-x']\n", "")


def test_command_options_are_defaults_of_init(write_program, run_command):
    write_program(
        """
        aiv.init(timeout=45, runtime="mock")
        aiv.init(device="910_93", servers=2, buffer_size=4 << 20, deterministic=True).barrier()
        print(__name__, sys.argv[1:])
        """,
        "tool.py",
    )
    options = "--timeout 30 --runtime mock --device 910_93 --servers 2 --buffer-size 4MiB --deterministic"
    result = run_command(*RUN, "-n", 2, *options.split(), "-m", "tool", "-x")
    assert (result.stdout, result.stderr) == ("__main__ ['-x']\n" * 2, "")


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('"Doc."\nimport os, torch.nn\nfrom numpy import ones', ["os", "torch.nn", "numpy"]),
        ("import os\nos.environ['A'] = '1'\nimport torch", ["os"]),
        ("import numpy, my_settings, torch", ["numpy"]),
    ],
)
def test_only_leading_imports_are_preloaded(tmp_path, source, expected):
    (tmp_path / "script.py").write_text(source)
    assert list(find_leading_imports(tmp_path / "script.py")) == expected


def test_ranks_divide_cores_and_have_distinct_seeds(write_program, run_command, default_threads):
    path = write_program(
        """
        import numpy.random
        from threadpoolctl import threadpool_info
        print(max(pool["num_threads"] for pool in threadpool_info()), numpy.random.rand())
        """
    )
    threads, draws = zip(*map(str.split, run_command(*RUN, "-n", 2, path).stdout.splitlines()), strict=True)
    assert max(map(int, threads)) <= max(1, len(os.sched_getaffinity(0)) // 2)
    assert len(set(draws)) == 2


def test_failed_job_prints_only_root_cause(write_program, run_command):
    path = write_program("comm = aiv.init()\nif comm.rank == 2:\n    {}['key']\ncomm.barrier()")
    result = run_command(*RUN, "-n", 4, path, status=1)
    assert result.stderr.startswith(
        f'pyhccl-aiv: rank 2 of 4 failed:\nTraceback (most recent call last):\n  File "{path}", line 5'
    )
    assert result.stderr.endswith("KeyError: 'key'\n")


@pytest.mark.parametrize(
    ("exit_rank", "status", "text"),
    [
        ("sys.exit(7)", 7, "rank 1 of 3 exited with status 7"),
        ("sys.exit('no input')", 1, "no input\npyhccl-aiv: rank 1 of 3 exited with status 1"),
        ("os.kill(os.getpid(), 9)", 137, "rank 1 of 3 was killed by SIGKILL"),
        ("sys.exit()", 1, "rank 1 exited without joining"),
    ],
)
def test_exit_before_init_fails_job(write_program, run_command, exit_rank, status, text):
    result = run_command(
        *RUN,
        "-n",
        3,
        write_program(f"if os.environ['PYHCCL_AIV_RANK'] == '1':\n    {exit_rank}\naiv.init()"),
        status=status,
    )
    assert text in result.stderr


def test_rank_that_never_joins_is_named_and_stopped(write_program, run_command):
    path = write_program("time.sleep(1000 * int(os.environ['PYHCCL_AIV_RANK']))\naiv.init()")
    result = run_command(*RUN, "-n", 2, "--timeout", 0.1, path, status=1)
    assert "CollectiveTimeout: rank 0: waited 0.1 s for rank 1 to join" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("-n 2 absent.py", "there is no script 'absent.py'"),
        ("-n 2 -m absent", "No module named absent"),
        ("-n 2 script.py", "SyntaxError"),
        ("-n 769 script.py", "768"),
        ("-n 2 --device 310P script.py", "310P"),
    ],
)
def test_usage_errors_are_printed_once(write_program, run_command, arguments, text):
    write_program("def (")
    result = run_command(*RUN, *arguments.split(), status=None)
    assert result.returncode != 0
    assert result.stderr.count(text) == 1
    assert "programs.py" not in result.stderr


SLEEPING_SCRIPT = """
    comm = aiv.init()
    try:
        print(os.getpid())
        time.sleep(1000)
    except KeyboardInterrupt:
        time.sleep(0.2)
        print("cleaned up")
"""


@pytest.mark.parametrize(
    ("number", "status", "output"),
    [(signal.SIGINT, 130, "cleaned up\n" * 2), (signal.SIGTERM, 143, ""), (signal.SIGKILL, -9, "")],
)
def test_signal_to_launcher_ends_ranks(write_program, start_command, number, status, output):
    launcher = start_command(*RUN, "-n", 2, write_program(SLEEPING_SCRIPT))
    pids = [int(launcher.stdout.readline()) for _ in range(2)]
    launcher.send_signal(number)
    assert launcher.communicate(timeout=60)[0] == output
    assert launcher.returncode == status
    wait_until(lambda: all(map(has_exited, pids)))


def test_terminal_ctrl_c_interrupts_each_rank_once(write_program, start_command):
    controller, terminal = pty.openpty()
    launcher = start_command(
        *RUN,
        "-n",
        2,
        write_program(SLEEPING_SCRIPT),
        stdin=terminal,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    for _ in range(2):
        launcher.stdout.readline()
    os.write(controller, b"\x03")
    stdout, stderr = launcher.communicate(timeout=60)
    assert stdout == "cleaned up\n" * 2
    assert (
        stderr == "pyhccl-aiv: stopped by SIGINT\nrank 0 exited with status 0\nrank 1 exited with status 0\n"
    )
    os.close(controller)
    os.close(terminal)


def test_ctrl_c_prints_state_of_each_rank(write_program, start_command):
    path = write_program(
        """
        import threading, numpy as np
        from tests.support.waiting import wait_until

        def report_when_blocked():
            wait_until(lambda: comm.history()[-1].operation == "all_reduce")
            print("ready")

        comm = aiv.init()
        comm.barrier()
        if comm.rank == 0:
            threading.Thread(target=report_when_blocked).start()
            comm.all_reduce(np.ones(1, np.float32))
        if comm.rank == 2:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        print("ready"); time.sleep(1000)
        """
    )
    launcher = start_command(*RUN, "-n", 3, path, env={"PYTHONPATH": str(REPOSITORY_ROOT)})
    assert [launcher.stdout.readline() for _ in range(3)] == ["ready\n"] * 3
    launcher.send_signal(signal.SIGINT)
    stderr = launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 130
    assert f"rank 0 was in all_reduce (call 2), at {path}:15: comm.all_reduce(" in stderr
    assert f"rank 1 had finished barrier (call 1), at {path}:18: " in stderr
    assert "rank 2 did not stop within 3 s:" in stderr
    assert f'File "{path}", line 18' in stderr
    assert stderr.endswith("rank 2 was killed\n")


def test_package_runs_as_module(write_program, run_command):
    path = write_program("print(aiv.init().rank)")
    result = run_command(sys.executable, "-m", "pyhccl_aiv", "run", "-n", 2, path)
    assert sorted(result.stdout.split()) == ["0", "1"]
    assert run_command(sys.executable, "-m", "pyhccl_aiv", "--help").stdout.startswith("Usage: pyhccl-aiv ")


def test_forked_child_exit_does_not_affect_job(write_program, run_command):
    path = write_program(
        """
        comm = aiv.init()
        for exit_child in (sys.exit, lambda: sys.exit(3), lambda: 1 / 0):
            if (pid := os.fork()) == 0:
                exit_child()
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            comm.barrier()
        """
    )
    assert run_command(*RUN, "-n", 2, path).stdout.split() == ["0", "0", "3", "3", "1", "1"]


@pytest.mark.parametrize("ending", ["", "comm.close()", "sys.exit(0)"])
def test_unawaited_failure_fails_job(write_program, run_command, ending):
    call = "comm.split(0).all_gather_v(np.ones(4), out=np.zeros(3), async_op=True)"
    path = write_program(f"import numpy as np\ncomm = aiv.init()\n{call}\n{ending}")
    stderr = run_command(*RUN, "-n", 2, path, status=1).stderr
    assert "all_gather_v (call 1)" in stderr
    assert "never waited" in stderr
